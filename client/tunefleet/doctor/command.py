"""`tunefleet doctor`: runs each check of the machine and prints what it finds. It changes and starts nothing."""

from collections import Counter
from collections.abc import Callable, Iterator

from tunefleet.doctor import compilers, controller, gpus, libraries, storage
from tunefleet.doctor.finding import Finding, problem
from tunefleet_common.errors import TunefleetError
from tunefleet_common.system.installation import is_whole_package
from tunefleet_common.system.settings import Settings, load_settings

Check = Callable[[Settings], Iterator[Finding]]


def _checks() -> dict[str, Check]:
    if not is_whole_package():
        return {
            "Package": libraries.check_light_client,
            "Libraries": libraries.check,
            "Controller": controller.check_controller,
        }
    from tunefleet.doctor import redis_server  # The light client lacks its libraries.

    return {
        "Libraries": libraries.check,
        "GPUs": gpus.check,
        "Compiler": compilers.check_torch_compile,
        "Shared memory": storage.check_shared_memory,
        "Disk": storage.check_disks,
        "Store": storage.check_store,
        "Redis": redis_server.check_redis,
        "Controller": controller.check_controller,
    }


def _findings(check: Check, settings: Settings) -> Iterator[Finding]:
    """Runs one check and turns its error into a finding, so that the other checks still run."""
    try:
        yield from check(settings)
    except TunefleetError as error:
        yield Finding("problem", str(error))  # The error's message includes the fix.
    except OSError as error:
        yield problem(f"The check failed: {error}.", "See that this user may read that path.")


def examine() -> int:
    """Returns the exit status: 1 if there is a problem, and 0 if there are at most warnings."""
    settings, levels = load_settings(), Counter[str]()
    for subject, check in _checks().items():
        for finding in _findings(check, settings):
            levels[finding.level] += 1
            print(f"{finding.level:<8} {subject:<14} {finding.text}", flush=True)
            for line in finding.fix.splitlines():
                print(f"{'':<23} {line}", flush=True)
    print(", ".join(f"{levels[level]} {level}{'s' * (levels[level] != 1)}" for level in ("problem", "warning")))
    return int(levels["problem"] > 0)
