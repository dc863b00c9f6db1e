# One image for Ray's nodes and the MLflow server. From the repository's root:
#   docker build --file infra/Dockerfile --tag tabtransformer:0.3.0 .

# This stage has the C compiler for the encoder's layers.
FROM python:3.11-bookworm AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM python:3.11-slim-bookworm
ENV PIP_NO_CACHE_DIR=1

# Ray's cluster launcher calls rsync and ssh in the container, and KubeRay's probes may call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

# Builds for CUDA versions after 12.6 have no code for a V100.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cu126
COPY constraints.txt /tmp/
RUN pip install --index-url "$TORCH_INDEX" "$(grep '^torch==' /tmp/constraints.txt)"
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --constraint /tmp/constraints.txt "$(echo /wheel/*.whl)[delta,iceberg,sql,text]" \
    boto3 'mlflow[auth]' 'psycopg2-binary>=2.9,<3'
RUN python -c "import sys, torch; found = torch.cuda.get_arch_list(); \
sys.exit(0 if 'sm_70' in found else f'torch {torch.__version__} has no V100 code, only {found}')"

# The launcher mounts files that belong to the host's user 1000, one of them in ~/.ray.
RUN useradd --create-home --uid 1000 ray && install -d -o ray -g ray /home/ray/.ray /app
USER 1000
WORKDIR /app
COPY --chown=ray jobs jobs
COPY --chown=ray pipelines pipelines
COPY --chown=ray infra/mlflow infra/mlflow

# GKE mounts the driver in /usr/local/nvidia, and leaves it to the image to look there.
ENV HOME=/home/ray \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_AUTH_MODE=token \
    RAY_JOB_STOP_WAIT_TIME_S=60 \
    RAY_USAGE_STATS_ENABLED=0 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI=""
CMD ["tabtransformer", "--help"]
