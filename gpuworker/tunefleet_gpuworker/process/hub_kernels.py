"""Pins the kernels that Transformers takes from the Hub, and keeps them out of models that processes share.

Without pins, each process asks the Hub for each kernel's latest commit. Loading then fails if the Hub is down, and
silently falls back to torch's own layers if a download breaks off.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass

import httpx2
import torch
from huggingface_hub import HfApi, constants
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from kernels._internals.resolver import HubCacheResolver, HubResolver, LocalKernel
from kernels._internals.validate import DigestValidator
from kernels._rust import KernelDependency, KernelVersion
from transformers import PreTrainedModel
from transformers.integrations.hub_kernels import is_kernel
from transformers.modeling_flash_attention_utils import lazy_import_flash_attention
from transformers.utils.import_utils import is_env_variable_true

from tunefleet_gpuworker.trainers import compat

_SWITCH = "USE_HUB_KERNELS"
SWAPS_LAYERS: bool = is_env_variable_true(_SWITCH, default="YES")
"""This worker's setting, which its new runs take."""
_NO_BUILD = ("Cannot find a build variant", "Cannot find a local snapshot")
"""How the library says, online and offline, that a kernel has no build for this device and torch."""
_MODE = "tunefleet_kernels_mode"

Commits = dict[str, str | None]
"""Commits by a kernel's repository and version. None means that the kernel has no build for the run's first device."""

_wanted: Commits = {}
_loaded: dict[str, LocalKernel | None] = {}
"""Each kernel's files, or None, keyed like `Commits`. An entry never changes, since the libraries cache kernels."""


class KernelUnavailable(BaseException):
    """A kernel is unavailable for now. Not an `Exception`, which Transformers would catch to do without the kernel."""


class OtherKernelLoaded(BaseException):
    """This process has loaded another commit of one of the run's kernels."""


def loaded() -> Commits:
    return {name: files and str(files.origin.revision) for name, files in _loaded.items()}


def use(commits: Commits) -> None:
    """Pins the commits that this process loads from now on. Raises if it has loaded another commit of a kernel."""
    global _wanted
    if any(commits.get(name, commit) != commit for name, commit in loaded().items()):
        raise OtherKernelLoaded
    _wanted = commits
    compat.resolve_hub_kernels_with(_Resolver)


def switch(swaps_layers: bool) -> None:
    os.environ[_SWITCH] = "YES" if swaps_layers else "NO"


def _is_outage(error: BaseException | None) -> bool:
    """Whether the Hub or the cache has failed. False if the Hub has answered that the kernel does not exist."""
    while error is not None:
        if isinstance(error, HfHubHTTPError) and error.response is not None:
            return error.response.status_code != 404 and not isinstance(error, RepositoryNotFoundError)
        if isinstance(error, httpx2.TransportError | OSError):
            return True
        error = error.__cause__
    return False


@dataclass(frozen=True)
class _Resolver:
    """Replaces the `kernels` library's resolver, which finds a kernel's files by its name."""

    trust_remote_code: bool | list[str]

    def resolve(self, *, api: HfApi, backend: str | None, kernel: KernelDependency) -> LocalKernel:
        version = kernel.version
        ref = f"v{version.version}" if isinstance(version, KernelVersion.Version) else version.revision
        name = f"{kernel.repo_id}@{ref}"
        if name not in _loaded:
            if name not in _wanted:
                _loaded[name] = self._latest(name, api, backend, kernel)
            elif commit := _wanted[name]:
                _loaded[name] = self._pinned(name, api, backend, kernel.repo_id, commit)
            else:
                _loaded[name] = None
        if _loaded[name] is None:
            raise FileNotFoundError(f"Cannot find a build of the kernel {name} for this run's device and torch.")
        return _loaded[name]

    def _download(self, api: HfApi, backend: str | None, kernel: KernelDependency) -> LocalKernel:
        return HubResolver(self.trust_remote_code).resolve(api=api, backend=backend, kernel=kernel).install(api=api)

    def _find_offline(self, api: HfApi, backend: str | None, kernel: KernelDependency) -> LocalKernel:
        files = HubCacheResolver(self.trust_remote_code).resolve(api=api, backend=backend, kernel=kernel)
        if not _cached(api, backend, kernel):
            raise OSError("HF_HUB_OFFLINE is set, and an earlier download has left only some of its files")
        return files

    def _latest(self, name: str, api: HfApi, backend: str | None, kernel: KernelDependency) -> LocalKernel | None:
        """The latest commit, as a plain script would get. While the Hub is down, the commit that this host got last."""
        try:
            get_files = self._find_offline if constants.HF_HUB_OFFLINE else self._download
            return get_files(api, backend, kernel)
        except Exception as error:
            if isinstance(error, FileNotFoundError) and str(error).startswith(_NO_BUILD):
                return None
            if not (constants.HF_HUB_OFFLINE or _is_outage(error)):
                raise
            if files := _cached(api, backend, kernel):
                return files
            raise KernelUnavailable(
                f"The kernel {name} is not in the cache, and cannot be had from the Hub ({_brief(error)}). The sweep "
                f"goes on by itself once it can. To train without such kernels, start the workers with {_SWITCH}=0."
            ) from error

    def _pinned(self, name: str, api: HfApi, backend: str | None, repository: str, commit: str) -> LocalKernel:
        kernel = KernelDependency(repository, KernelVersion.Revision(commit))
        try:
            return _cached(api, backend, kernel) or self._download(api, backend, kernel)
        except Exception as error:
            raise KernelUnavailable(
                f"A run began with commit {commit:.12} of the kernel {name}, which cannot be had for this device and "
                f"torch {torch.__version__} ({_brief(error)}). The sweep goes on by itself once it can. To give that "
                "run up, stop it, and clone it 'fresh'."
            ) from error


def _cached(api: HfApi, backend: str | None, kernel: KernelDependency) -> LocalKernel | None:
    """The kernel's cached files, or None if any is missing. A broken download leaves only some files."""
    try:
        files = HubCacheResolver(trust_remote_code=True).resolve(api=api, backend=backend, kernel=kernel)
        DigestValidator().validate_kernel(kernel=files)
    except (OSError, ValueError, RuntimeError):
        return None
    has_code = any(path.name != "metadata.json" for path in files.variant_path.iterdir())
    return files if has_code else None


def _brief(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.200}"


def _models_in(model: torch.nn.Module) -> Iterator[PreTrainedModel]:
    return (module for module in model.modules() if isinstance(module, PreTrainedModel))


def detach(model: torch.nn.Module) -> None:
    """Removes the kernels before pickling. Their modules exist only in a process that has loaded them."""
    for each in _models_in(model):
        if each.use_kernels:
            setattr(each, _MODE, each.kernels_mode)
            each.reset_kernels()


def attach(model: torch.nn.Module) -> None:
    """Undoes `detach` on an unpickled model: gives it the kernels that loading it normally would."""
    for each in _models_in(model):
        if is_kernel(attention := compat.attention_implementation(each.config)):
            # The process that made the model has checked the publisher.
            lazy_import_flash_attention(attention, allow_all_kernels=True)
        if _MODE in vars(each):
            each.set_use_kernels(True, mode=vars(each).pop(_MODE))
