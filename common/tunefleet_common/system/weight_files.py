"""Reads and writes safetensors files without torch. Such a file is a length, a JSON header, and the tensors' bytes."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import xxhash


def _read_header(file: IO[bytes]) -> dict[str, Any]:
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return {name: entry for name, entry in header.items() if name != "__metadata__"}


def tensor_names(path: Path) -> list[str]:
    with path.open("rb") as file:
        return list(_read_header(file))


def with_empty_tensor(name: str) -> bytes:
    """The content of a file whose only tensor has no values."""
    header = json.dumps({name: {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}}).encode()
    return len(header).to_bytes(8, "little") + header


def weights_checksum(folder: Path, on_progress: Callable[[], None] = lambda: None) -> str:
    """Covers the tensors' names and bytes. The files' metadata is left out, since it is written in any order."""
    checksum = xxhash.xxh3_128()
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            checksum.update(json.dumps(_read_header(file), sort_keys=True).encode())
            while block := file.read(8 << 20):
                checksum.update(block)
                on_progress()
    return f"xxh3-{checksum.hexdigest()}"
