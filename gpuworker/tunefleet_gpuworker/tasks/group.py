"""A worker's part in a group: meeting the other ranks at each task, and leaving when the group breaks up."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn, TypeVar

from redis import Redis

from tunefleet_common.protocol import broker
from tunefleet_common.protocol.messages import ChunkDone, ChunkTask, Holdings, Message, RunKey
from tunefleet_gpuworker.process import progress_signal, ranks
from tunefleet_gpuworker.process.process_group import ProcessGroup, backend_for
from tunefleet_gpuworker.run.live_runs import LiveRuns
from tunefleet_gpuworker.tasks import failures
from tunefleet_gpuworker.tasks.lease import Lease, LeaseLost
from tunefleet_gpuworker.trainers.divergence import Diverged

_GRACE_SECONDS = 3
"""How long a rank that has lost its lease may take to leave its task, before its process is ended."""
_ECHO_SECONDS = 10
"""How long a rank keeps back an error that another rank's fault may have caused, so that the fault comes first."""
_LOOK_MILLISECONDS = 200
_LETTER_SECONDS = 3600


class NeedsFreshProcess(BaseException):
    """The task must be handed back, and this process replaced."""


class _Identity(Message):
    workers: list[str]
    backend: str
    formed_under: str
    """The lease of the task for which the group was formed. The same workers may form a group more than once."""


class _Letter(Message):
    rank: int


class _Greeting(_Letter):
    group: _Identity | None
    parked: list[tuple[RunKey, str]]
    """The group's runs that this rank holds, each with the id of its state."""


class _Address(_Letter):
    port: int


L = TypeVar("L", bound=_Letter)


class Group:
    """Keeps the process group from one task to the next, for as long as the members stay the same."""

    def __init__(self, redis: Redis, live: LiveRuns, exit_process: Callable[[], NoReturn]) -> None:
        self._redis, self._live, self._exit_process = redis, live, exit_process
        self._identity: _Identity | None = None
        self._process_group: ProcessGroup | None = None
        self._can_join_another = True
        """False once the process has sharded a model, or has failed to form a group.

        torch caches what it has worked out for the ranks' shards. And it names each group by a counter, which a failed
        attempt leaves ahead of a new process's, so that the two would wait for each other under different names.
        """

    def holdings(self) -> Holdings:
        return self._live.holdings().model_copy(update={"group": self._identity.workers if self._identity else []})

    @contextmanager
    def joined(self, task: ChunkTask, lease: Lease) -> Iterator[None]:
        """Waits for the other ranks. Within the block, all ranks hold the same parked runs of the group."""
        greeting = _Greeting(rank=task.rank, group=self._identity, parked=self._live.group_runs())
        greetings = self._exchange(task, lease, greeting)
        wanted = _Identity(
            workers=[member.worker for member in task.group],
            backend=backend_for(task.config.args.get("ddp_backend")),
            formed_under=self._identity.formed_under if self._identity else "",
        )
        if all(each.group == wanted for each in greetings):
            self._live.keep_group_runs(set.intersection(*(set(each.parked) for each in greetings)))
        else:
            self._form(task, lease, wanted.model_copy(update={"formed_under": task.leading_lease}))
        assert self._process_group is not None
        self._can_join_another &= not task.config.is_sharded
        try:
            with self._process_group.in_use():
                yield
        except (Exception, LeaseLost) as error:
            if lease.lost.wait(_ECHO_SECONDS if _is_echo(error, lease) else 0):
                self.break_up()
                raise LeaseLost from None
            raise

    def _form(self, task: ChunkTask, lease: Lease, identity: _Identity) -> None:
        if not self._can_join_another:
            raise NeedsFreshProcess
        self._leave()

        def share_port(port: int) -> int:
            return self._exchange(task, lease, _Address(rank=task.rank, port=port))[0].port

        try:
            self._process_group = ProcessGroup(task.rank, len(task.group), identity.backend, share_port)
        except Exception:
            self._can_join_another = False
            if lease.lost.wait(_ECHO_SECONDS):  # Another rank has died, whatever this error says.
                self._exit_process()
            raise
        self._identity = identity

    def _exchange(self, task: ChunkTask, lease: Lease, own: L) -> list[L]:
        """Each rank's letter, by rank. Goes through Redis, so that the wait ends if a rank never comes."""
        stream = broker.meeting_key(task.leading_lease, type(own).__name__)
        self._redis.pipeline().xadd(stream, {"json": own.model_dump_json()}).expire(stream, _LETTER_SECONDS).execute()
        letters, position = dict[int, L](), "0"
        while len(letters) < len(task.group):
            lease.require_held()
            progress_signal.beat()
            for _, entries in self._redis.xread({stream: position}, block=_LOOK_MILLISECONDS):
                position = entries[-1][0]
                for letter in [type(own).model_validate_json(fields["json"]) for _, fields in entries]:
                    letters[letter.rank] = letter
        return [letters[rank] for rank in range(len(task.group))]

    def conclude(self, done: ChunkDone) -> ChunkDone:
        """Waits until all ranks are done, and returns rank 0's report for all of them."""
        holdings, peaks = zip(*ranks.gather((self.holdings(), done.peak_memory)), strict=True)
        peak = max(filter(None, peaks), default=None)
        return done.model_copy(update={"holdings_by_rank": list(holdings), "peak_memory": peak})

    def break_up(self) -> None:
        """Leaves for good. That is due after a task that was cut short, since the collectives may be out of step."""
        if not self._can_join_another:
            self._exit_process()
        try:
            self._leave()
        except Exception:  # noqa: BLE001 - A process whose group is half ended is of no more use.
            self._exit_process()

    def _leave(self) -> None:
        """Ends the process group, and with it the runs that are parked on it."""
        if self._process_group:
            self._live.keep_group_runs(set())
            self._process_group.end()
        self._identity = self._process_group = None


def _is_echo(error: BaseException, lease: Lease) -> bool:
    """Whether another rank probably has more to say: it has broken the connection, or reports the divergence."""
    return failures.cause_of(error) == "crash" or (isinstance(error, Diverged) and not lease.is_leading)


@contextmanager
def ending_process_if_stuck(lease: Lease) -> Iterator[None]:
    """Ends this process if the block outlasts the lease: a collective with a lost rank cannot be interrupted."""
    has_left = threading.Event()

    def guard() -> None:
        lease.lost.wait()
        if not has_left.wait(_GRACE_SECONDS):
            with suppress(OSError):
                os.write(2, b"Another rank has failed or was lost, so this rank's process ends.\n")
            os._exit(1)

    threading.Thread(target=guard, name="group guard", daemon=True).start()
    try:
        yield
    finally:
        has_left.set()
