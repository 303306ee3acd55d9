"""How a client learns the controller's release, and what it says if the two differ."""

from importlib.metadata import version

from packaging.version import Version

HEADER = "Tunefleet-Release"
"""Each of the controller's responses has this header."""
WITHOUT_HEADER = "0.1.0"
"""The release of the controllers that send no such header."""


def own() -> str:
    return version("tunefleet")


def is_newer(release: str, than: str) -> bool:
    return Version(release) > Version(than)


def advice(controller: str, is_local: bool) -> str | None:
    """Says which side to upgrade. None if the controller has this client's release."""
    both = f"The controller runs tunefleet {controller}, and this client is {own()}."
    if is_newer(controller, than=own()):
        return f"{both} Upgrade the client."
    if is_newer(own(), than=controller):
        return f"{both} {'Run `tunefleet down`, and try again' if is_local else 'Upgrade the controller'}."
    return None
