"""Serves MLflow's pages for the embedded database, on the address and port given as arguments."""

import os
import signal
import sys
from collections.abc import Mapping
from urllib.parse import urlsplit

from tunefleet_common.errors import InputError
from tunefleet_common.system.processes import on_parents_death, python_module, run_service
from tunefleet_common.system.settings import load_settings
from tunefleet_controller.trackers.mlflow import embedded_uri, open_client


def _listed(text: str) -> list[str]:
    return text.replace(",", " ").split()


def proxy_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that make MLflow also answer at the addresses in MLFLOW_PUBLIC_URL.

    MLflow refuses a request whose Host is not local, and a search whose Origin is not local. Setting
    MLFLOW_SERVER_ALLOWED_HOSTS replaces the default local hosts, which an SSH tunnel needs.
    """
    if not (urls := _listed(environment.get("MLFLOW_PUBLIC_URL", ""))):
        return {}
    from mlflow.server.security_utils import get_default_allowed_hosts  # This takes seconds.

    hosts = _listed(environment.get("MLFLOW_SERVER_ALLOWED_HOSTS", "")) or get_default_allowed_hosts()
    origins = _listed(environment.get("MLFLOW_SERVER_CORS_ALLOWED_ORIGINS", ""))
    for url in urls:
        address = urlsplit(url.lower())
        if address.scheme not in ("http", "https") or not address.hostname:
            raise InputError(f"MLFLOW_PUBLIC_URL has '{url}'. Write it as in a browser: https://mlflow.example.com")
        default_port = ":443" if address.scheme == "https" else ":80"
        origins.append(f"{address.scheme}://{address.netloc.removesuffix(default_port)}")
        hosts += [address.hostname, f"{address.hostname}:*"]  # A proxy may pass the name on with or without a port.
    return {"MLFLOW_SERVER_ALLOWED_HOSTS": ",".join(hosts), "MLFLOW_SERVER_CORS_ALLOWED_ORIGINS": ",".join(origins)}


def main() -> None:
    host, port = sys.argv[1:]
    home = load_settings().home
    # MLflow forwards SIGTERM to its server process. SIGKILL would leave that process running.
    on_parents_death(signal.SIGTERM)
    open_client(home)
    command = python_module("mlflow", "server", "--host", host, "--port", port, "--workers", "1")
    command += ["--backend-store-uri", embedded_uri(home), "--no-serve-artifacts", "--app-name", "tunefleet"]
    command += ["--default-artifact-root", str(home / "mlflow" / "artifacts")]
    environment = os.environ | proxy_variables(os.environ)
    # With its defaults of four workers and a job runner, the server takes 2.6 GB.
    os.execve(command[0], command, environment | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})


if __name__ == "__main__":
    run_service(main)
