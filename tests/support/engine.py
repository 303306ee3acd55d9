"""Commands for a real Docker engine."""

import os
import subprocess

from support.programs import program


def output_of(*command, **options):
    """The command's output. If it fails, the test fails with all that the command said."""
    words = list(map(str, command))
    result = subprocess.run(
        words, stdin=options.pop("stdin", subprocess.DEVNULL), capture_output=True, text=True, **options
    )
    assert result.returncode == 0, f"{words}\n{result.stdout[-5000:]}\n{result.stderr[-5000:]}"
    return result.stdout.strip()


def docker(*arguments, **options):
    return output_of(program("docker"), *arguments, **options)


def docker_succeeds(*arguments):
    return subprocess.run([program("docker"), *arguments], capture_output=True).returncode == 0


def compose_environment():
    """Only what leads to the engine. Any other variable would win over a project's own settings."""
    return {name: value for name, value in os.environ.items() if name in ("PATH", "HOME") or name.startswith("DOCKER_")}
