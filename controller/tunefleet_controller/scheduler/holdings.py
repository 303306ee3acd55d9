"""Works out which of a worker's parked runs and process groups are still of use."""

from tunefleet_common.protocol.messages import Holdings, RunKey
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Worker
from tunefleet_controller.scheduler.run_record import Run


def live_runs(fleet: Fleet, worker: Worker) -> set[RunKey]:
    """The runs that the worker could continue straight from its memory, a group's runs only with the same ranks."""
    return {
        key
        for key, state_id in worker.holdings.live
        if (run := fleet.find(key)) and run.has_work and _latest_state_id(run) == state_id
        if run.devices == 1 or intact_group(fleet, worker)
    }


def _latest_state_id(run: Run) -> str | None:
    if run.saves.writing:
        return run.saves.writing.state_id
    return run.saved.id if run.saved else None


def intact_group(fleet: Fleet, worker: Worker) -> list[Worker]:
    """The ranks of the worker's process group. Empty if it has none, or if any rank has since left the group."""
    ids = worker.holdings.group
    ranks = [fleet.workers[id] for id in ids if id in fleet.workers and fleet.workers[id].holdings.group == ids]
    return ranks if len(ranks) == len(ids) else []


def without_group(fleet: Fleet, holdings: Holdings) -> Holdings:
    """What a worker still holds once its process group has broken."""
    live = [(key, state_id) for key, state_id in holdings.live if (run := fleet.find(key)) and run.devices == 1]
    return holdings.model_copy(update={"live": live, "group": []})
