"""Saves and restores users' callbacks, so that they do not notice that their run has been rebuilt from a snapshot."""

from transformers import DefaultFlowCallback, PrinterCallback, ProgressCallback, TrainerCallback
from transformers.trainer_callback import CallbackHandler

from tunefleet_gpuworker.process import patch_watch
from tunefleet_gpuworker.state import encoding
from tunefleet_gpuworker.state.training_state import CallbackState


def _storable_attributes(callback: TrainerCallback) -> dict[str, object]:
    values = {}
    for name, value in getattr(callback, "__dict__", {}).items():
        try:
            encoding.encode(value, {})
        except (encoding.Unencodable, RecursionError):
            continue
        values[name] = value
    return values


def _unstorable_ids(callback: TrainerCallback) -> dict[str, int]:
    """The identities of the attributes that a snapshot cannot hold."""
    storable = _storable_attributes(callback)
    return {name: id(value) for name, value in getattr(callback, "__dict__", {}).items() if name not in storable}


class UserCallbacks:
    """A rebuilt run's callbacks get their attributes back, and usually get no second `on_train_begin`.

    A callback does get that event again if it holds something that a snapshot cannot, such as an open file or a hook's
    handle. All callbacks get it again if any of them patched the libraries as training began.
    """

    _handler: CallbackHandler

    def __init__(self, callbacks: list[TrainerCallback | type], saved: list[CallbackState] | None) -> None:
        self._callbacks = [callback() if isinstance(callback, type) else callback for callback in callbacks]
        self._unstorable_as_made = list(map(_unstorable_ids, self._callbacks))
        self._saved = saved
        self._patches: patch_watch.Patches = {}
        self._patched_at_begin = False
        self.restored_by_trainer: set[int] = set()
        """The ids of objects that a callback may share with a user's trainer class, and that are restored already."""

    def before_begin(self) -> None:
        if self._callbacks:
            self._patches = patch_watch.patches()

    def after_begin(self) -> None:
        if self._callbacks:
            before, self._patches = self._patches, patch_watch.patches()
            self._patched_at_begin = before != self._patches

    def lost_patches(self) -> list[str]:
        """The names that callbacks had patched during training. This build of the run lacks those patches."""
        return self._saved[0].patched if self._saved else []

    def listening(self) -> list[TrainerCallback]:
        """The callbacks to build the trainer with. The others join at `rejoin`."""
        if not self._saved:
            return list(self._callbacks)
        return [callback for callback, state in zip(self._callbacks, self._saved, strict=True) if state.begins]

    def adopt_from(self, handler: CallbackHandler) -> None:
        """Takes in the callbacks that a user's trainer class has added or replaced while it was built."""
        built_in = (DefaultFlowCallback, PrinterCallback, ProgressCallback)
        self._callbacks = [each for each in handler.callbacks if type(each) not in built_in]
        self._unstorable_as_made = list(map(_unstorable_ids, self._callbacks))
        silent = set(map(id, self._callbacks)) - set(map(id, self.listening()))
        handler.callbacks = [each for each in handler.callbacks if id(each) not in silent]

    def all(self) -> list[TrainerCallback]:
        return list(self._callbacks)

    def attach(self, handler: CallbackHandler) -> None:
        self._handler = handler

    def rejoin(self) -> None:
        """Restores and re-adds the callbacks, once the rebuilt run has reached the point of the snapshot."""
        for callback, state in zip(self._callbacks, self._saved or [], strict=self._saved is not None):
            for name, value in state.attributes.items():
                if id(getattr(callback, name, None)) not in self.restored_by_trainer:
                    setattr(callback, name, value)
        users_ids = set(map(id, self._callbacks))
        built_in = [callback for callback in self._handler.callbacks if id(callback) not in users_ids]
        place = next(at for at, each in enumerate(built_in) if not isinstance(each, DefaultFlowCallback))
        # A new list, because the handler may be half way through the old list.
        self._handler.callbacks = [*built_in[:place], *self._callbacks, *built_in[place:]]

    def capture(self) -> list[CallbackState]:
        patched = patch_watch.differing(self._patches, patch_watch.patches()) if self._callbacks else []
        return [
            CallbackState(
                attributes=_storable_attributes(callback),
                begins=self._patched_at_begin or _unstorable_ids(callback) != as_made,
                patched=patched,
            )
            for callback, as_made in zip(self._callbacks, self._unstorable_as_made, strict=True)
        ]
