"""Adds `tunefleet_common`, which lies outside this folder, to the light client's wheel and source archive."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CommonPackage(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        is_source_archive = (root / "PKG-INFO").exists()  # An archive has its own copy, which this hook put there.
        parent = root if is_source_archive else root.parent / "common"
        build_data["force_include"][str(parent / "tunefleet_common")] = "tunefleet_common"
