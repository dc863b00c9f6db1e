# Ray, MLflow, PostgreSQL and SeaweedFS (S3) on one machine. Needs the image and infra/.env:
# see docs/guides/deploy.md.
name: tabtransformer

x-image: &image
  image: tabtransformer:0.3.0
  pull_policy: never
  init: true

x-s3: &s3
  AWS_ENDPOINT_URL: http://s3:9000
  AWS_DEFAULT_REGION: us-east-1
  AWS_ACCESS_KEY_ID: tabtransformer
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it in infra/.env}

x-node: &node
  <<: *image
  shm_size: 4gb
  environment:
    <<: *s3
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it in infra/.env}
    MLFLOW_TRACKING_URI: http://mlflow:5000
    MLFLOW_TRACKING_USERNAME: admin
    MLFLOW_TRACKING_PASSWORD: ${MLFLOW_TRACKING_PASSWORD:?set it in infra/.env}

services:
  ray-head:
    <<: *node
    command: ray start --block --head --num-cpus=0 --dashboard-host=0.0.0.0 --disable-usage-stats
    ports: ["127.0.0.1:8265:8265"]
    depends_on:
      mlflow: {condition: service_healthy}
    healthcheck:
      test: [CMD, ray, health-check, "--address=ray-head:6379"]
      start_period: 2m

  ray-worker: &worker
    <<: *node
    command: ray start --block --address=ray-head:6379
    depends_on:
      ray-head: {condition: service_healthy}

  ray-gpu-worker:
    <<: *worker
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  mlflow:
    <<: *image
    command: sh infra/mlflow/serve.sh
    environment:
      <<: *s3
      PGHOST: postgres
      PGDATABASE: mlflow
      PGUSER: mlflow
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
      MLFLOW_ARTIFACTS_DESTINATION: s3://mlflow
      MLFLOW_AUTH_ADMIN_USERNAME: admin
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_TRACKING_PASSWORD:?set it in infra/.env}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_FLASK_SERVER_SECRET_KEY:?set it in infra/.env}
      MLFLOW_SERVER_ALLOWED_HOSTS: "mlflow:5000,localhost:*,127.0.0.1:*"
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      buckets: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:5000/health"]
      start_period: 2m

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 5s
      start_period: 1m

  s3:
    # Locks need conditional writes, so check those before you change the version.
    image: chrislusf/seaweedfs:4.18
    # Its filer asks for no key, so all but S3 stays on the container's loopback.
    command: >-
      server -dir=/data -ip=127.0.0.1 -master.volumeSizeLimitMB=256 -volume.max=0
      -s3 -s3.ip.bind=0.0.0.0 -s3.port=9000 -s3.port.iceberg=0
    environment: *s3
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["s3:/data"]
    healthcheck:
      test: [CMD, wget, -q, -O, "-", "http://127.0.0.1:9000/healthz"]
      interval: 5s
      start_period: 1m

  buckets:
    <<: *image
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        for name in {"mlflow", "tabtransformer"} - {b["Name"] for b in s3.list_buckets()["Buckets"]}:
            s3.create_bucket(Bucket=name)
    environment: *s3
    depends_on:
      s3: {condition: service_healthy}

volumes:
  postgres:
  s3:
