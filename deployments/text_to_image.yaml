# A text-to-image set from a list of URLs and captions: see docs/captions.md.
name: text-to-image
sources:
  - {kind: table, uri: data/pairs.parquet}  # or a CSV, TSV or JSONL, with the columns url and caption
download: {resize: 1024}
max_failed: 0.5  # old lists have many dead links
# One pass of one model serves the copies, the captions, the prompts and text search.
embed: {model: google/siglip-base-patch16-224}
audit: {captions: drop, labels: ignore}
steps:
  # Columns to filter by in `where`, once the report has shown their values.
  - use: "shardmill.steps:prompts"
    options:
      watermark: a stock photo with a watermark
      document: a screenshot or a page of text
select:
  where: "captions IS NOT NULL"
  filters: {min_side: 256, max_aspect: 2.5, blank: true, blurry: true}
outputs:
  - {format: webdataset}
