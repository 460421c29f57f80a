# Prefect, Postgres, S3 and workers on one machine. docs/infra.md says how to write .env and start it.
name: shardmill

x-environment: &environment
  PREFECT_API_URL: http://server:4200/api
  PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?set PREFECT_PASSWORD in infra/.env}
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_ACCESS_KEY_ID: shardmill
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set S3_SECRET_KEY in infra/.env}
  AWS_DEFAULT_REGION: us-east-1
  SHARDMILL_STORE: s3://shardmill/store

x-container: &container
  image: ${SHARDMILL_IMAGE:-shardmill}
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-client: &client
  <<: *container
  environment: *environment
  shm_size: 2gb
  volumes:
    - ${SHARDMILL_INPUT:?set SHARDMILL_INPUT in infra/.env to the folder of your recipes and images}:/data:ro
    - cache:/var/cache/shardmill
    # On disk, because whole shards pass through it.
    - /tmp
  depends_on:
    server: {condition: service_healthy}
    bucket: {condition: service_completed_successfully}

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in infra/.env}
    networks: [database]
    volumes: [postgres:/var/lib/postgresql]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=prefect]
      interval: 5s
      retries: 24

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 port asks for a key, so the others stay inside the container.
    command:
      - server
      - -s3
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -volume.max=0
      - -master.volumeSizeLimitMB=1024
      - -master.volumePreallocate=false
      - -master.telemetry=false
    environment:
      AWS_ACCESS_KEY_ID: shardmill
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set S3_SECRET_KEY in infra/.env}
    ports: ["127.0.0.1:8333:8333"]
    volumes: [s3:/data]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      retries: 24

  bucket:
    <<: *container
    command: [python, -c, "import s3fs; s3fs.S3FileSystem().makedirs('shardmill', exist_ok=True)"]
    environment: *environment
    depends_on:
      s3: {condition: service_healthy}

  server:
    <<: *container
    restart: unless-stopped
    command: [prefect, server, start, --host, 0.0.0.0]
    environment:
      PREFECT_SERVER_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?set PREFECT_PASSWORD in infra/.env}
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_DATABASE_DRIVER: postgresql+asyncpg
      PREFECT_SERVER_DATABASE_HOST: postgres
      PREFECT_SERVER_DATABASE_NAME: prefect
      PREFECT_SERVER_DATABASE_USER: prefect
      PREFECT_SERVER_DATABASE_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in infra/.env}
      # Kept in memory, a lease would be lost in a restart, and its dataset could never run again.
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
      PREFECT_HOME: /var/cache/shardmill/prefect
    volumes: [server:/var/cache/shardmill]
    networks: [default, database]
    ports: ["127.0.0.1:4200:4200"]
    tmpfs: [/tmp]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      start_period: 2m

  cpu-worker:
    <<: *client
    restart: unless-stopped
    command: [prefect, worker, start, --type, process, --pool, cpu]

  gpu-worker:
    <<: *client
    profiles: [gpu]
    restart: unless-stopped
    # One run uses every GPU.
    command: [prefect, worker, start, --type, process, --pool, gpu, --limit, "1"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  # docker compose run --rm shardmill ARGUMENTS
  shardmill:
    <<: *client
    profiles: [command]
    entrypoint: [shardmill]
    working_dir: /data

networks:
  database: {internal: true}

volumes:
  cache:
  postgres:
  s3:
  server:
