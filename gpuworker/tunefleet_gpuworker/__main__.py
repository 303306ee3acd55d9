"""Starts this host's workers, as `tunefleet worker` does."""

from tunefleet_common.system.processes import run_service
from tunefleet_gpuworker.host.supervisor import main

if __name__ == "__main__":
    run_service(main)
