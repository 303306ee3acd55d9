# Gives the fleet all the GPUs, with a worker for each. It needs NVIDIA's container toolkit.
services:
  worker:
    command: [tunefleet, worker, --gpus, all]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
