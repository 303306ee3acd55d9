"""Writes the safetensors format into a file whose room is reserved, which the library's own writer cannot."""

import json
from pathlib import Path

import torch
import xxhash
from safetensors.torch import _TYPES

_NAMES = {dtype: name for name, dtype in _TYPES.items()}


class TensorFile:
    def __init__(self, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
        # The format allows no gaps, so only this order keeps each tensor aligned.
        self._tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
        header: dict[str, object] = {"__metadata__": metadata}
        offset = 0
        for name, tensor in self._tensors.items():
            place = [offset, offset := offset + tensor.nbytes]
            header[name] = {"dtype": _NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": place}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        self.size = len(self._header) + offset

    def write(self, path: Path) -> str:
        """Returns the file's checksum."""
        checksum = xxhash.xxh3_128(self._header)
        path.touch()
        with path.open("r+b") as file:
            file.write(self._header)
            for tensor in self._tensors.values():
                data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
                checksum.update(data)
                file.write(data)
            file.truncate()
        return checksum.hexdigest()
