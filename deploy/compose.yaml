# A fleet on one machine. `docker compose up` trains on the CPU; add compose.gpu.yaml for the GPUs, as `make up` does.
name: tunefleet

x-service: &service
  image: ${FLEET_IMAGE:-tunefleet}
  pull_policy: never
  init: true
  restart: unless-stopped
  env_file:
    - {path: .env, required: false} # HF_TOKEN, WANDB_API_KEY, TUNEFLEET_LIVE_BUDGET and the like
  environment:
    TUNEFLEET_HOME: /data/home
    TUNEFLEET_STORE: ${TUNEFLEET_STORE:-/data/store}
    TUNEFLEET_SHM_DIR: /dev/shm
    TUNEFLEET_REDIS_URL: unix:///run/redis/redis.sock
    HF_HOME: /data/huggingface
    TRITON_CACHE_DIR: /data/home/cache/triton
    MLFLOW_DISABLE_TELEMETRY: "true"
  volumes:
    - home:/data/home
    - store:/data/store
    - huggingface:/data/huggingface
    - socket:/run/redis
    # Docker drops a tmpfs volume with its last user, so the other services keep it while the worker restarts.
    # Without nocopy, a new container would give it the owner and mode of the image's own folder.
    - shm:/dev/shm:nocopy
    - ${MODELS_DIR:-./models}:/models:ro
    # With CA_BUNDLE, this covers the system's certificates. Without, it lands where nothing reads it.
    - ${CA_BUNDLE:-/dev/null}:/etc/ssl/${CA_BUNDLE:+certs/}ca-certificates.crt:ro

x-fetches: &fetches "import sys, urllib.request as r; r.build_opener(r.ProxyHandler({})).open(sys.argv[1])"

x-checks: &checks
  interval: 10s
  timeout: 15s
  retries: 6
  start_period: 120s

services:
  # It has no port, since every user of the machine could reach one, and whoever writes to Redis can run code.
  redis:
    image: ${REDIS_IMAGE:-redis:8}
    command: [redis-server, --port, "0", --unixsocket, /run/redis/redis.sock, --unixsocketperm, "777",
              --appendonly, "yes", --appendfsync, always, --save, ""]
    restart: unless-stopped
    volumes:
      - redis:/data
      - socket:/run/redis
    healthcheck:
      <<: *checks
      test: [CMD, redis-cli, -e, -s, /run/redis/redis.sock, ping]
      interval: 2s

  # The image is built for this service, and the others use it too.
  controller:
    <<: *service
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        BASE_IMAGE: ${BASE_IMAGE:-python:3.11-slim}
        TORCH_BACKEND: ${TORCH_BACKEND:-}
        TORCH_VERSION: ${TORCH_VERSION:-}
      secrets: [ca_bundle, pip_conf]
    command: [tunefleet, controller, --host, 0.0.0.0, --port, "8642"]
    ports: ["127.0.0.1:${API_PORT:-8642}:8642"]
    depends_on:
      redis: {condition: service_healthy}
    stop_grace_period: 3m
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, *fetches, "http://127.0.0.1:8642/api/v1/health"]
      interval: 3s # The worker starts once this check has passed.

  # It depends on the controller so that `down` stops it first, while its checkpoints can still be committed.
  worker:
    <<: *service
    command: [tunefleet, worker, --slots, "${SLOTS:-1}"]
    hostname: fleet
    depends_on:
      controller: {condition: service_healthy}
    stop_grace_period: 30m
    healthcheck:
      <<: *checks
      test: [CMD, python, -m, tunefleet_gpuworker.health]
      interval: 30s

  mlflow:
    <<: *service
    command: [python, -m, tunefleet_controller.trackers.mlflow_ui, 0.0.0.0, "5000"]
    ports: ["127.0.0.1:${MLFLOW_PORT:-5000}:5000"]
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, *fetches, "http://127.0.0.1:5000/health"]

  flower:
    <<: *service
    command: [python, -m, tunefleet_controller.flower_ui, 0.0.0.0, "5555"]
    ports: ["127.0.0.1:${FLOWER_UI_PORT:-5555}:5555"]
    depends_on:
      redis: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, *fetches, "http://127.0.0.1:5555/healthcheck"]

volumes:
  redis:
  home: # The token, MLflow's database, tokenized data and compiled kernels.
  store:
  huggingface:
  socket:
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=1m,mode=1777"}
  shm:
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=${SHM_SIZE:-50%},mode=1777"}

secrets:
  ca_bundle:
    file: ${CA_BUNDLE:-/dev/null}
  pip_conf:
    file: ${PIP_CONF:-/dev/null}
