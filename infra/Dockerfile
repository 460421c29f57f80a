# One image for Prefect's server, its workers, flow runs and Ray nodes. Build it from the project's root:
#   CUDA:  docker build -f infra/Dockerfile -t shardmill .
#   CPU:   the same, with --build-arg TORCH_INDEX=<PyTorch's index of CPU wheels>
# torch's wheels bring their own CUDA libraries, so neither needs a CUDA base image.
ARG PYTHON=3.11

FROM python:${PYTHON}-bookworm AS build
ARG TORCH_INDEX=
ARG EXTRAS=coco,lmdb,demo,ray,docker,kubernetes
ENV PATH=/opt/shardmill/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /opt/source
RUN python3 -m venv /opt/shardmill
# A layer of its own: torch is most of the image, and changes least.
COPY constraints.txt ./
RUN pip install --constraint constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} torch torchvision
COPY pyproject.toml README.md LICENSE ./
COPY cli cli
COPY deployments deployments
COPY flows flows
COPY shardmill shardmill
COPY tasks tasks
RUN pip install --constraint constraints.txt ".[$EXTRAS]" && pip check

FROM python:${PYTHON}-slim-bookworm
RUN useradd --uid 10001 --user-group --home-dir /var/cache/shardmill --create-home shardmill
COPY --from=build /opt/shardmill /opt/shardmill
# Everything that is written goes to /tmp or the home folder, so the rest can be read-only.
ENV PATH=/opt/shardmill/bin:$PATH \
    HOME=/var/cache/shardmill \
    SHARDMILL_CACHE=/var/cache/shardmill/models \
    HF_HOME=/var/cache/shardmill/huggingface \
    NUMBA_CACHE_DIR=/var/cache/shardmill/numba \
    PREFECT_HOME=/tmp/prefect \
    PREFECT_UI_STATIC_DIRECTORY=/tmp/prefect-ui \
    PYTHONUNBUFFERED=1
ENV DO_NOT_TRACK=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    RAY_USAGE_STATS_ENABLED=0
# What NVIDIA's container runtime mounts, and where some clusters put the driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# A number, or Kubernetes can't tell that it isn't root.
USER 10001:10001
WORKDIR /var/cache/shardmill
# No ENTRYPOINT: Prefect's workers give a job its whole command.
CMD ["shardmill", "--help"]
