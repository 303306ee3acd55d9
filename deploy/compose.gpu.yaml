# Gives the fleet all the GPUs, with SLOTS workers for each. It needs NVIDIA's container toolkit.
services:
  worker:
    command: [tunefleet, worker, --gpus, all, --slots, "${SLOTS:-1}"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
