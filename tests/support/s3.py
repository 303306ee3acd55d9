"""A real S3 server on loopback, or on a container network of the tests."""

import contextlib
import os
import socket
import subprocess
from unittest import mock

import fsspec

from support.fleets import wait_until
from support.programs import program

BUCKET = "bucket"


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def variables(port, address="127.0.0.1"):
    login = {"AWS_ACCESS_KEY_ID": "tests", "AWS_SECRET_ACCESS_KEY": "tests-secret", "AWS_DEFAULT_REGION": "us-east-1"}
    return login | {
        "AWS_ENDPOINT_URL": f"http://{address}:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": f"127.0.0.1,{address}",
    }


@contextlib.contextmanager
def serving(folder, address="127.0.0.1"):
    """Yields its port. Meanwhile this process's environment leads to it."""
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer", "admin") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = [program("weed"), "mini", f"-dir={folder}", f"-ip={address}", f"-ip.bind={address}"]
    command += ["-master.telemetry=false", "-admin.ui=false", "-webdav=false", "-s3.port.iceberg=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    fsspec.get_filesystem_class("s3").clear_instance_cache()  # One that is kept leads to an earlier server.
    with (
        mock.patch.dict(os.environ, variables(ports["s3.port"], address)),
        (folder / "weed.log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            wait_until(lambda: _answers(address, ports["s3.port"]))
            fsspec.filesystem("s3").mkdir(BUCKET)
            yield ports["s3.port"]
        finally:
            server.kill()


def _answers(address, port):
    with contextlib.suppress(OSError), socket.create_connection((address, port)):
        return True
