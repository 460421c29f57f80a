# For `prefect deploy`, in place of `shardmill deploy`. Copy it, put your recipe under `parameters`, and run:
#
#   prefect work-pool create shardmill-cpu --type process
#   prefect work-pool create shardmill-gpu --type process
#   prefect deploy --all --prefect-file prefect.yaml
#
# Paths are not made absolute here, so write URLs or absolute paths. For a URL with a password or a signature,
# write env://SHARDMILL_SECRET_<NAME>, and set that variable on the workers.
name: shardmill

# Workers import the flows from their installed shardmill, so there is no code to fetch. With no step at all,
# Prefect would copy a container's whole working directory before each run.
pull:
  - prefect.deployments.steps.set_working_directory: {directory: "."}

deployments:
  - name: flowers
    entrypoint: shardmill.flows.pipeline.build
    concurrency_limit: 1
    schedules:
      - {slug: nightly, cron: "0 2 * * *", timezone: UTC}
    work_pool:
      name: shardmill-cpu
      job_variables: &job
        env: {DO_NOT_TRACK: "1"}
    parameters:
      recipe:
        name: flowers
        sources:
          - {kind: folder, uri: "s3://my-bucket/flowers"}
        splits: {val: 0.1}
        store: "s3://my-bucket/shardmill"
        # To run every stage on one pool, leave out this key and the deployment below.
        compute: {gpu_deployment: shardmill-features/gpu}

  # Embed and neighbors. Any number of recipes can share it.
  - name: gpu
    entrypoint: shardmill.flows.features.features
    enforce_parameter_schema: false  # so that it outlasts an upgrade of shardmill
    work_pool:
      name: shardmill-gpu
      job_variables: *job
