# shardmill run examples/photos.yaml --set sources.0.uri=/path/to/photos
name: photos
sources:
  - {kind: folder, uri: photos}      # photos/<class>/<image>, beside this file
splits: {val: 0.1}                   # by a hash of each id, so a sample never moves
embed: {model: facebook/dinov2-small, size: 224}
audit:
  duplicates: drop
  leaks: drop                        # the training copy goes, never the evaluation one
  labels: flag
  outliers: flag
select:
  per_class: 100
  strategy: representative
  filters: {min_side: 64, blank: true}
outputs:
  - {format: webdataset, shard_size: 256MB, resize: 512, strip_metadata: true}
