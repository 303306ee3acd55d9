# A further host for a fleet that runs with compose.hosts.yaml. Add compose.gpu.yaml for the GPUs. See docs/hosts.md.
name: tunefleet-worker

services:
  worker:
    image: ${FLEET_IMAGE:-tunefleet}
    pull_policy: never
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        BASE_IMAGE: ${BASE_IMAGE:-python:3.11-slim}
        TORCH_BACKEND: ${TORCH_BACKEND:-}
        TORCH_VERSION: ${TORCH_VERSION:-}
      secrets: [ca_bundle, pip_conf]
    command: [tunefleet, worker, --slots, "${SLOTS:-1}"]
    init: true
    restart: unless-stopped
    uts: host # Its workers are named for this machine.
    depends_on: [shm-keeper]
    stop_grace_period: 30m
    env_file:
      - {path: .env, required: false} # The store's credentials, HF_TOKEN and the like
    environment:
      TUNEFLEET_REDIS_URL: rediss://:${REDIS_PASSWORD:?set it in .env}@${REDIS_ADDRESS:?set it in .env}:6380/0?ssl_ca_certs=/tls/redis.crt
      TUNEFLEET_STORE: ${TUNEFLEET_STORE:?set it in .env}
      TUNEFLEET_HOME: /data/home
      TUNEFLEET_SHM_DIR: /dev/shm
      HF_HOME: /data/huggingface
      TRITON_CACHE_DIR: /data/home/cache/triton
    volumes:
      - home:/data/home
      - huggingface:/data/huggingface
      - shm:/dev/shm:nocopy
      - ${TLS_DIR:-./tls}:/tls:ro
      - ${MODELS_DIR:-./models}:/models:ro
      # With CA_BUNDLE, this covers the system's certificates. Without, it lands where nothing reads it.
      - ${CA_BUNDLE:-/dev/null}:/etc/ssl/${CA_BUNDLE:+certs/}ca-certificates.crt:ro
    healthcheck:
      test: [CMD, python, -m, tunefleet_gpuworker.health]
      interval: 30s
      timeout: 15s
      retries: 6
      start_period: 120s

  # Docker drops a tmpfs volume with its last user, so this service keeps the snapshots while the worker restarts.
  shm-keeper:
    image: ${FLEET_IMAGE:-tunefleet}
    pull_policy: never
    command: [sleep, infinity]
    init: true
    restart: unless-stopped
    network_mode: none
    volumes:
      - shm:/dev/shm:nocopy

volumes:
  home:
  huggingface:
  shm:
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=${SHM_SIZE:-50%},mode=1777"}

secrets:
  ca_bundle:
    file: ${CA_BUNDLE:-/dev/null}
  pip_conf:
    file: ${PIP_CONF:-/dev/null}
