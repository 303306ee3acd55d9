"""Users' callbacks, which must not notice that their run has been rebuilt from a snapshot."""

from typing import Any

from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from tunefleet_gpuworker.process import patch_watch
from tunefleet_gpuworker.state import encoding


def _carriable(callback: TrainerCallback) -> dict[str, Any]:
    values = {}
    for name, value in getattr(callback, "__dict__", {}).items():
        try:
            encoding.encode(value, {})
        except (encoding.Unencodable, RecursionError):
            continue
        values[name] = value
    return values


def _others(callback: TrainerCallback) -> dict[str, int]:
    """The identities of the attributes that a snapshot cannot hold."""
    carriable = _carriable(callback)
    return {name: id(value) for name, value in getattr(callback, "__dict__", {}).items() if name not in carriable}


class UserCallbacks:
    """A rebuilt run's callbacks get their attributes back, and do not hear training begin a second time.

    One that has acquired what a snapshot cannot hold, such as an open file or a hook's handle, does hear it
    again, since that is its only way to acquire it anew. So do all, if the libraries were patched as training began.
    """

    def __init__(self, callbacks: list[Any], saved: list[dict[str, Any]] | None) -> None:
        self._callbacks = [callback() if isinstance(callback, type) else callback for callback in callbacks]
        self._as_made = list(map(_others, self._callbacks))
        self._saved = saved
        self._handler: Any = None
        self._patches: patch_watch.Patches = {}
        self._patch_at_begin = False

    def before_begin(self) -> None:
        if self._callbacks:
            self._patches = patch_watch.patches()

    def after_begin(self) -> None:
        if self._callbacks:
            before, self._patches = self._patches, patch_watch.patches()
            self._patch_at_begin = before != self._patches

    def lost_patches(self) -> list[str]:
        """What they had patched in the middle of training, which this build of the run lacks."""
        return self._saved[0].get("patched", []) if self._saved else []

    def listening(self) -> list[TrainerCallback]:
        """Those to build the trainer with."""
        saved = self._saved or [{"begins": True}] * len(self._callbacks)
        return [callback for callback, state in zip(self._callbacks, saved, strict=True) if state["begins"]]

    def attach(self, handler: Any) -> None:
        self._handler = handler

    def rejoin(self) -> None:
        """Called when the rebuilt run has come to where the snapshot was taken."""
        for callback, state in zip(self._callbacks, self._saved or [], strict=self._saved is not None):
            for name, value in state["attributes"].items():
                setattr(callback, name, value)
        own = [each for each in self._handler.callbacks if all(each is not callback for callback in self._callbacks)]
        place = next(index for index, each in enumerate(own) if isinstance(each, PrinterCallback | ProgressCallback))
        # A new list, since the handler may be half way through the old one.
        self._handler.callbacks = [*own[:place], *self._callbacks, *own[place:]]

    def capture(self) -> list[dict[str, Any]]:
        patched = patch_watch.differing(self._patches, patch_watch.patches()) if self._callbacks else []
        return [
            {
                "attributes": _carriable(callback),
                "begins": self._patch_at_begin or _others(callback) != as_made,
                "patched": patched,
            }
            for callback, as_made in zip(self._callbacks, self._as_made, strict=True)
        ]
