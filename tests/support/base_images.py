"""The images that the compose files start from: the official ones, or stand-ins where those cannot be pulled."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.engine import docker, docker_succeeds, output_of
from support.programs import program

STAND_INS = Path(__file__).with_name("stand-ins")
DEBIAN_RELEASE = "bookworm"
"""Its Python is 3.11."""


def base_images():
    """The settings that name them. The tests send pickled functions, so the image needs their version of Python."""
    official = {"BASE_IMAGE": f"python:3.{sys.version_info.minor}-slim", "REDIS_IMAGE": "redis:8"}
    if all(_is_there(image) or docker_succeeds("pull", image) for image in official.values()):
        return official
    assert sys.version_info[:2] == (3, 11), "The official images cannot be pulled, and the stand-in has Python 3.11."
    return {"BASE_IMAGE": _stand_in("python"), "REDIS_IMAGE": _stand_in("redis")}


def _is_there(image):
    return docker_succeeds("image", "inspect", image)


def _stand_in(name):
    image = f"tunefleet-stand-in-{name}"
    docker("build", "--build-arg", f"DEBIAN={_debian()}", "--target", name, "--tag", image, STAND_INS)
    return image


def _debian():
    image = f"tunefleet-stand-in-debian:{DEBIAN_RELEASE}"
    if not _is_there(image):
        as_root = [] if os.getuid() == 0 else ["sudo"]
        root = tempfile.mkdtemp(prefix="tunefleet-debian-")
        try:
            output_of(*as_root, program("debootstrap"), "--variant=minbase", DEBIAN_RELEASE, root, *_mirror())
            output_of(*as_root, "chmod", "755", root)
            with subprocess.Popen(
                [*as_root, "tar", "--create", "--directory", root, "."], stdout=subprocess.PIPE
            ) as tar:
                docker("import", "-", image, stdin=tar.stdout)
        finally:
            output_of(*as_root, "rm", "--recursive", "--one-file-system", root)
    return image


def _mirror():
    """A list with this machine's Debian mirror. If apt knows none, it is empty, and debootstrap takes its default."""
    if not shutil.which("apt-get"):
        return []
    return output_of("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()[:1]
