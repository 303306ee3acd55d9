"""What keeping each row's result adds to an evaluation of 1,000 rows, beside plain TRL's `evaluate`.

A shared machine's speed drifts by a tenth from one second to the next. So on a CPU the two sides run at once, as two
threads on one core, and each thread's own time is taken. On a GPU they take turns.
"""

import contextlib
import io
import itertools
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from benchmarks import setting
from support.inprocess import Bench
from tunefleet_common.protocol.messages import Progress
from tunefleet_common.spec.catalog import load_catalog
from tunefleet_gpuworker.tasks.predictions_file import with_predictions

MODEL = "random:128x2"
"""A batch of this model is about as short as a GPU's, so the fleet's share is as large as it gets."""


def on_the_fleet(spec: dict, folder: Path) -> Callable[[], None]:
    """All that a worker does for an evaluation, including the write that it leaves to another thread."""
    bench = Bench(folder, spec, load_catalog(folder))
    training = bench.build()

    def evaluate() -> None:
        training.evaluate()
        progress = Progress(lease="lease", step=0, total_steps=1, rows=training.take_rows())
        assert with_predictions(progress, training.take_predictions(), bench.task(), bench.store).predictions

    return evaluate


def under_plain_trl(spec: dict, folder: Path, device: str) -> Callable[[], object]:
    args = SFTConfig(folder, use_cpu=device == "cpu", report_to="none", disable_tqdm=True, **spec["args"])
    train, held_out = (Dataset.from_list(spec["data"][split]) for split in ("train", "eval"))
    lora = LoraConfig(task_type="CAUSAL_LM", **spec["lora"])
    name = spec["model"]["name"]
    return SFTTrainer(name, args, train_dataset=train, eval_dataset=held_out, peft_config=lora).evaluate


def main() -> None:
    parser = setting.parser(__doc__, MODEL)
    parser.add_argument("--rows", type=int, default=1000)
    options = parser.parse_args()
    clock = time.thread_time if options.device == "cpu" else time.perf_counter
    spec = setting.spec(options, "predictions", bf16=False)
    spec["data"]["eval"] = list(itertools.islice(itertools.cycle(setting.orders()), options.rows))

    def timed(evaluate: Callable[[], object]) -> float:
        began = clock()
        evaluate()
        return clock() - began

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        sides = on_the_fleet(spec, Path(folder)), under_plain_trl(spec, Path(folder), options.device)
        torch.set_num_threads(1)
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        with ThreadPoolExecutor(2 if options.device == "cpu" else 1) as threads:
            _, *times = [list(threads.map(timed, sides)) for _ in range(1 + options.repeats)]  # The first warms up.
    setting.show("Plain TRL", [theirs for _, theirs in times], "s")
    setting.show("tunefleet", [ours for ours, _ in times], "s")
    setting.show("An evaluation takes longer by", [100 * (ours / theirs - 1) for ours, theirs in times], "%")


if __name__ == "__main__":
    main()
