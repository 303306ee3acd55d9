# All that the Docker tests change in the real files.
services:
  worker:
    command: [tunefleet, worker, --workers, "1"]
    healthcheck: {interval: 10s}
    volumes:
      - ${GATES_DIR}:${GATES_DIR} # Through this folder a test holds runs at a step.
