"""A fleet on several hosts, from the compose files: each host has folders of its own, and a line that can be cut."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import threading

from support import compose, s3
from support.faults import LEASE_SECONDS
from support.fleets import Fleet, wait_until
from tunefleet import FleetError

PASSWORD, TOKEN = "the-password", "the-token"


class Line:
    """Forwards ports. While it is cut it neither passes nor refuses anything, and afterwards it delivers late."""

    def __init__(self, stack):
        self._stack, self.whole = stack, threading.Event()
        self.whole.set()

    def to(self, port):
        listener = self._stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        threading.Thread(target=self._accept, args=[listener, port], daemon=True).start()
        return listener.getsockname()[1]

    def _accept(self, listener, port):
        while listener.fileno() >= 0:
            with contextlib.suppress(OSError):
                threading.Thread(target=self._join, args=[listener.accept()[0], port], daemon=True).start()

    def _join(self, near, port):
        with contextlib.suppress(OSError), near, socket.create_connection(("127.0.0.1", port)) as far:
            threading.Thread(target=self._pump, args=[far, near], daemon=True).start()
            self._pump(near, far)

    def _pump(self, source, target):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 16)) and self.whole.wait():
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


def make_certificate(folder, address="127.0.0.1"):
    """With the command that the manual gives."""
    (command,) = re.findall(
        r"^openssl req .*?[^\\]$", (compose.DEPLOY.parent / "docs/hosts.md").read_text(), re.M | re.S
    )
    (folder / "tls").mkdir(parents=True)
    subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env=os.environ | {"REDIS_ADDRESS": address},
        check=True,
        capture_output=True,
    )


class Hosts:
    def __init__(self, stack, folder, s3_port):
        self.store, self._stack, self._folder = f"s3://{s3.BUCKET}/{folder.name}", stack, folder
        self._settings = {"REDIS_PASSWORD": PASSWORD, "REDIS_ADDRESS": "127.0.0.1", "TUNEFLEET_STORE": self.store}
        self._s3_port, self.hosts, self.lines = s3_port, {}, {}
        make_certificate(folder / "centre")
        self.centre = self._project("centre", ["compose.yaml", "compose.hosts.yaml"], s3_port)
        self.centre.up("controller")
        url = f"http://127.0.0.1:{self.centre.ports['controller']}"
        self.client = Fleet(folder / "laptop", None, shm=folder, TUNEFLEET_URL=url, TUNEFLEET_TOKEN=TOKEN)

    def _project(self, name, files, s3_port):
        variables = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "TUNEFLEET_TOKEN": TOKEN}
        variables |= s3.variables(s3_port) | {"TUNEFLEET_LEASE_SECONDS": str(2 * LEASE_SECONDS)}
        project = compose.Project(compose.configuration(*files, **self._settings), self._folder / name, **variables)
        self._stack.callback(project.kill)
        return project

    def add(self, name):
        line = self.lines[name] = Line(self._stack)
        shutil.copytree(self._folder / "centre/tls", self._folder / name / "tls")
        host = self.hosts[name] = self._project(name, ["compose.worker.yaml"], line.to(self._s3_port))
        service, port = host.services["worker"], line.to(self.centre.ports["redis"])
        service["command"] += ["--workers", "1"]
        service["environment"] = {
            key: text.replace(":6380/", f":{port}/") for key, text in service["environment"].items()
        }
        host.up("worker")

    def workers(self):
        """The names of those that can train, by their hosts'."""
        with contextlib.suppress(FleetError):
            names = {worker["pid"]: worker["name"] for worker in self.client.status()["workers"]}
            return {
                name: names[each.pid] for name in self.hosts for each in self.hosts[name].family() if each.pid in names
            }
        return {}

    def wait_for(self, *names):
        return wait_until(lambda: set(workers := self.workers()) == set(names) and workers, pause=0.2)

    def empty_redis(self):
        self.centre.kill("redis")
        shutil.rmtree(self.centre.volume("redis"))
        self.centre.up("redis")
