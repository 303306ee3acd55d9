# Any Debian or Ubuntu image with Python 3.11 or newer and pip will do. torch's wheel brings CUDA's libraries along.
# Functions from notebooks load only on the minor version of Python that pickled them, so match your users'.
ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 10001 tunefleet \
    && install --directory --owner tunefleet /data/home /data/store /data/huggingface
WORKDIR /home/tunefleet

COPY deploy/with-network-settings scripts/uv-pip /src/
SHELL ["/src/with-network-settings", "/bin/sh", "-c"]
ENV PIP_BREAK_SYSTEM_PACKAGES=1 UV_BREAK_SYSTEM_PACKAGES=1

# Triton and torch.compile build code as a run starts, with g++ and Python.h. Debian packages that header separately.
RUN --mount=type=secret,id=ca_bundle,mode=0444 \
    header=$(python -c "import sysconfig; print(sysconfig.get_path('include'))")/Python.h \
    && header_package=$(test -f "$header" || python -c "import sys; print(f'libpython3.{sys.version_info.minor}-dev')") \
    && apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ $header_package \
    && rm -rf /var/lib/apt/lists/*

RUN --mount=type=secret,id=ca_bundle --mount=type=secret,id=pip_conf \
    python -m pip install --no-cache-dir uv

# A change to the source does not build this layer again. The services cannot write bytecode, so it is compiled here.
COPY pyproject.toml /src/
ARG TORCH_BACKEND
ARG TORCH_VERSION
RUN --mount=type=secret,id=ca_bundle --mount=type=secret,id=pip_conf \
    /src/uv-pip python install --system --no-cache --compile-bytecode \
    --requirements /src/pyproject.toml --extra gcs --extra s3 --extra tensorboard --extra wandb \
    ${TORCH_BACKEND:+--torch-backend $TORCH_BACKEND --reinstall-package torch} ${TORCH_VERSION:+torch==$TORCH_VERSION}

RUN --mount=type=secret,id=ca_bundle --mount=type=secret,id=pip_conf --mount=type=bind,target=/clone \
    python -m pip install --no-cache-dir --no-deps /clone

# NVIDIA's container toolkit mounts CUDA for `compute`, and for `utility` NVML, with which the worker finds the GPUs.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Libraries that bring their own certificates use the system's instead, which compose replaces with CA_BUNDLE.
ENV SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
ENV REQUESTS_CA_BUNDLE=$SSL_CERT_FILE AWS_CA_BUNDLE=$SSL_CERT_FILE

SHELL ["/bin/sh", "-c"]
USER tunefleet
CMD ["tunefleet", "--help"]
