"""The real compose files on a real engine, as projects with a folder of their own in the place of deploy/."""

import contextlib
import secrets
import shutil
import subprocess
from pathlib import Path

from support.compose import DEPLOY, laptop
from support.engine import compose_environment, docker, output_of
from support.fleets import free_port, wait_until
from support.programs import program
from tunefleet import FleetError

MODEL = "/models/tiny"
"""The tiny model, as the containers see it."""
TEST_OVERRIDES = Path(__file__).with_name("compose.tests.yaml")


class Containers:
    """A compose project. As a context manager, it removes its containers, networks and volumes."""

    def __init__(self, folder, files, model, settings):
        self.name, self.folder = f"tunefleet-test-{secrets.token_hex(4)}", folder
        self.ports = {name: free_port() for name in ("API_PORT", "MLFLOW_PORT", "FLOWER_UI_PORT")}
        self.settings = self.ports | {"OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1} | settings
        shutil.copytree(model, folder / "models" / "tiny")
        output_of("chmod", "-R", "a+rX", folder / "models")
        self._command = [program("docker-compose"), "--project-name", self.name, "--project-directory", folder]
        for file in files:
            self._command += ["--file", DEPLOY / file]

    def __enter__(self):
        (self.folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in self.settings.items()))
        return self

    def __exit__(self, *_):
        self.compose("down", "--volumes", "--timeout", "0")

    def compose(self, *arguments):
        return output_of(*self._command, *arguments, env=compose_environment())

    def spawn(self, *arguments):
        return subprocess.Popen([*self._command, *arguments], env=compose_environment())

    def up(self, *arguments):
        self.compose("up", "--detach", "--no-build", *arguments)

    def container(self, service):
        return f"{self.name}-{service}-1"

    def inspect(self, service, field):
        return docker("inspect", "--format", f"{{{{{field}}}}}", self.container(service))

    def execute(self, service, *command):
        return docker("exec", self.container(service), *command)

    def crash(self, service):
        """Kills the service's main process, and waits for the engine to restart it, as `docker kill` would not."""
        restarts = int(self.inspect(service, ".RestartCount"))
        kill_the_child_of_init = "import psutil; psutil.Process(1).children()[0].kill()"
        # The command itself may die with the container, so its status says nothing.
        subprocess.run([program("docker"), "exec", self.container(service), "python", "-c", kill_the_child_of_init])
        wait_until(lambda: int(self.inspect(service, ".RestartCount")) > restarts, pause=0.5)

    def client(self, **options):
        """A client outside the containers, with the token that the manual's command prints."""
        token = self.compose("exec", "-T", "controller", "cat", "/data/home/token")
        return laptop(self.folder, self.ports["API_PORT"], token, **options)

    def print_logs(self):
        print(self.compose("logs", "--no-color", "--timestamps", "--tail", "40"))


def ready_workers(client):
    """The names of the workers that can train. There are none while the controller does not answer."""
    with contextlib.suppress(FleetError):
        return {worker["name"] for worker in client.status()["workers"] if worker["pid"]}
    return set()
