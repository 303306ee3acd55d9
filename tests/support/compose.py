"""Runs the services of a compose file as local processes, for machines without a Docker engine."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil

from support.faults import kill
from support.fleets import Fleet, free_port, wait_until
from support.programs import program
from tunefleet.fleet.local_control import redis_server

DEPLOY = Path(__file__).parents[2] / "deploy"

STOP_WAS_ASKED = "return redis.call('hget', redis.call('keys', 'tunefleet:lease:*')[1], 'stop')"
ASK_IF_STOPPING = ["redis-cli", "-s", "/run/redis/redis.sock", "eval", STOP_WAS_ASKED, "0"]
"""A command for the service redis. It prints 1 once the only running task has been told to stop at its next step."""


def laptop(folder, port, token, **options):
    """A client with an empty home and no programs, such as Redis."""
    variables = {"TUNEFLEET_URL": f"http://127.0.0.1:{port}", "TUNEFLEET_TOKEN": token, "NO_PROXY": "127.0.0.1"}
    return Fleet(folder / "laptop", None, shm=folder / "no shm", PATH="/nowhere", **variables | options)


def configuration(*files, **variables):
    """What compose makes of the files. It raises if compose does not accept them."""
    options = [part for file in files for part in ("--file", DEPLOY / file)]
    command = [program("docker-compose"), *options, "--env-file", os.devnull, "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, env={"PATH": os.environ["PATH"]} | variables))


class Project:
    """Volumes become folders, and published ports free ones on loopback. All else is as the file has it."""

    def __init__(self, configuration, folder, **variables):
        self.services, self.folder, self.variables = configuration["services"], Path(folder), variables
        self.ports = {name: free_port() for name, service in self.services.items() if "ports" in service}
        self.processes = {}

    def volume(self, source):
        (folder := self.folder / Path(source).name).mkdir(exist_ok=True)
        return folder

    def _translated(self, name, text):
        service = self.services[name]
        places = {volume["target"]: str(self.volume(volume["source"])) for volume in service["volumes"]}
        places |= {str(port["target"]): str(self.ports[name]) for port in service.get("ports", [])}
        places["0.0.0.0"] = "127.0.0.1"
        return re.sub("|".join(map(re.escape, sorted(places, reverse=True))), lambda found: places[found[0]], text)

    def execute(self, name, command, **options):
        """As `docker compose exec`. The service gets none of this process's environment."""
        service = self.services[name]
        path = [Path(sys.executable).parent, Path(redis_server()).resolve().parent, os.defpath]
        environment = {key: self._translated(name, value) for key, value in service.get("environment", {}).items()}
        environment |= {"PATH": os.pathsep.join(map(str, path)), "HOME": str(self.volume(f"{name}-user"))}
        environment |= {key: os.environ[key] for key in {"PYTHONPATH"} & os.environ.keys()} | self.variables
        folder = self.volume("redis" if name == "redis" else f"{name}-user")
        return subprocess.Popen(
            [self._translated(name, part) for part in command], env=environment, cwd=folder, **options
        )

    def is_healthy(self, name):
        assert self.processes[name].poll() is None, self.log(name)
        return self.passes_health_check(name)

    def passes_health_check(self, name):
        check = self.services[name]["healthcheck"]["test"][1:]
        return self.execute(name, check, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).wait() == 0

    def wait_for_health(self, name):
        wait_until(lambda: self.is_healthy(name), pause=1)

    def up(self, *names):
        for name in names or self.services:
            if name in self.processes:
                continue
            for needed, dependency in self.services[name].get("depends_on", {}).items():
                self.up(needed)
                if dependency["condition"] == "service_healthy":
                    self.wait_for_health(needed)
            with (self.folder / f"{name}.log").open("a") as log:
                self.processes[name] = self.execute(name, self.services[name]["command"], stdout=log, stderr=log)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def family(self, *names):
        """The services' processes, and all that those have started."""
        found = []
        for process in [self.processes[name] for name in names or self.processes]:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
        return found

    def kill(self, *names):
        kill(self.family(*names))
        for name in names or list(self.processes):
            self.processes.pop(name).wait()

    def down(self):
        """In the reverse order of their dependencies, as compose does."""
        while self.processes:
            _, process = self.processes.popitem()
            process.terminate()
            process.wait(120)
