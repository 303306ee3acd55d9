"""Serves MLflow's pages for the embedded database, on the address and port given as arguments."""

import os
import signal
import sys

from tunefleet_common.processes import on_parents_death, python_module
from tunefleet_common.settings import load_settings
from tunefleet_controller.trackers.mlflow import embedded_uri, open_client


def main(host: str, port: str) -> None:
    home = load_settings().home
    on_parents_death(signal.SIGTERM)  # MLflow passes this on to the server that it starts, which SIGKILL would leave.
    open_client(home)
    command = python_module("mlflow", "server", "--host", host, "--port", port, "--workers", "1")
    command += ["--backend-store-uri", embedded_uri(home), "--no-serve-artifacts"]
    command += ["--default-artifact-root", str(home / "mlflow" / "artifacts")]
    # With its defaults of four workers and a job runner, the server takes 2.6 GB.
    os.execve(command[0], command, os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})


if __name__ == "__main__":
    main(*sys.argv[1:])
