"""The reports that a real controller process applies in a second, with 256 simulated workers and many runs."""

import argparse
import base64
import contextlib
import json
import tempfile
import time
from pathlib import Path

from benchmarks.setting import show
from support.fleets import Fleet, free_port, wait_until
from support.servers import running_redis
from tunefleet import FleetError, choice
from tunefleet_common.protocol import broker
from tunefleet_common.protocol import messages as m

HOSTS, WORKERS_PER_HOST, CHUNKS, STEPS = 32, 8, 8, 80
VALUES = dict.fromkeys(
    ("loss", "grad_norm", "learning_rate", "entropy", "num_tokens", "mean_token_accuracy", "epoch"), 0.5
)

POP_EACH = "local tasks = {} for i, key in ipairs(KEYS) do tasks[i] = redis.call('rpop', key) end return tasks"


class Workers:
    """They take the real tasks from their queues, and answer each at once with the reports of a real chunk."""

    def __init__(self, redis: object) -> None:
        self.redis, self.sent, self.beat_at = redis, 0, 0.0
        names = [(f"host{host}", f"host{host}.gpu{gpu}") for host in range(HOSTS) for gpu in range(WORKERS_PER_HOST)]
        self.infos = [m.WorkerInfo(id=name, name=name, host=host, device="GPU", session="") for host, name in names]
        self.live: dict[str, dict] = {name: {} for _, name in names}

    def turn(self) -> None:
        pipe, reports = self.redis.pipeline(transaction=False), []
        if time.monotonic() - self.beat_at > 5:
            self.beat_at, reports = time.monotonic(), [m.Heartbeat(worker=info, pid=1) for info in self.infos]
        queues = [broker.queue_name(info.id) for info in self.infos]
        for info, message in zip(self.infos, self.redis.eval(POP_EACH, len(queues), *queues), strict=True):
            if message:
                (text,), *_ = json.loads(base64.b64decode(json.loads(message)["body"]))
                reports += self.chunk(info, m.ChunkTask.model_validate_json(text))
        for report in reports:
            broker.send(pipe, report)
        self.sent += len(pipe.execute())
        time.sleep(0.05)

    def chunk(self, info: m.WorkerInfo, task: m.ChunkTask) -> list[m.Report]:
        start, now, lease, live = task.state.step if task.state else 0, time.time(), task.lease, self.live[info.id]
        step = start + STEPS // CHUNKS
        state = m.Saved(id=lease, step=step, host=info.host, location=lease, bytes=1, checksum="")
        for run in (*task.evict, *list(live)[:-7], task.run):
            live.pop(run, None)
        live[task.run] = lease
        span = m.ChunkSpan(worker=info.name, from_step=start, to_step=step, first_step_at=now, last_step_at=now)
        model, holdings = lease if step == STEPS else None, m.Holdings(live=list(live.items()))
        return [
            m.Started(lease=lease),
            m.Progress(lease=lease, step=step, total_steps=STEPS, rows=[m.Row(step=step, at=now, values=VALUES)]),
            m.ChunkDone(lease=lease, state=state, span=span, means={"loss": 0.5}, model=model, holdings=holdings),
        ]

    def applied_after(self, reports: int) -> int:
        """Works until at least so many more reports have been applied, and returns how many have been in all."""
        wanted = self.sent - self.redis.xlen(broker.REPORTS) + reports
        while (applied := self.sent - self.redis.xlen(broker.REPORTS)) < wanted:
            self.turn()
        return applied


def reports_per_second(runs: int, reports: int) -> float:
    """All the runs are in progress at once, which is the most that the scheduler can have to choose from."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        Path(folder, "config.json").write_text("{}")
        url, redis = stack.enter_context(running_redis(folder, "--appendonly", "yes", "--appendfsync", "always"))
        port = free_port()
        fleet = Fleet(
            folder, None, TUNEFLEET_REDIS_URL=url, TUNEFLEET_URL=f"http://127.0.0.1:{port}", TUNEFLEET_TOKEN="t"
        )
        stack.callback(fleet.shm.rmdir)
        stack.callback(stack.enter_context(fleet.spawn("controller", "--port", port, stderr=None)).kill)
        wait_until(lambda: _is_up(fleet))
        spec = {"trainer": "sft", "model": folder, "data": {"train": [{"text": "a"}]}, "trackers": []}
        fleet.submit(spec | {"args": {"seed": choice(*range(runs))}, "search": {"concurrent": runs}})
        workers = Workers(redis)
        before, began = workers.applied_after(2000), time.monotonic()
        return (workers.applied_after(reports) - before) / (time.monotonic() - began)


def _is_up(fleet: Fleet) -> object:
    with contextlib.suppress(FleetError):
        return fleet.status()
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--reports", type=int, default=15_000)
    options = parser.parse_args()
    few, many = (
        show(
            f"{runs:,} runs",
            [reports_per_second(runs, options.reports) for _ in range(options.repeats)],
            "reports a second",
        )
        for runs in (1000, 10_000)
    )
    print(f"  a report takes {few / many:.2f} times as long")


if __name__ == "__main__":
    main()
