# Any Debian or Ubuntu image with Python 3.11 or newer will do. torch's wheel brings CUDA's libraries along.
# Functions from notebooks load only on the minor version of Python that pickled them, so match your users'.
ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}

# Triton compiles a launcher for each of its kernels when that first runs.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

# Only a change to pyproject.toml builds this layer again.
WORKDIR /src
COPY pyproject.toml deploy/requirements.py ./
RUN python requirements.py > requirements.txt && pip install --no-cache-dir --requirement requirements.txt

COPY README.md LICENSE ./
COPY common common
COPY controller controller
COPY gpuworker gpuworker
COPY client client
RUN pip install --no-cache-dir --no-deps .

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 10001 tunefleet \
    && install --directory --owner tunefleet /data/home /data/store /data/huggingface
USER tunefleet
WORKDIR /home/tunefleet
CMD ["tunefleet", "--help"]
