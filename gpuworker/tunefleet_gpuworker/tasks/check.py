"""Builds a spec's trainers and calls its functions, without training. The argument is a folder that serves as store."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tunefleet_common.protocol.messages import CheckReport
from tunefleet_common.spec.config import RunConfig, digest
from tunefleet_common.spec.optimizers import optimizer_of
from tunefleet_common.store import FolderStore
from tunefleet_gpuworker.inputs.user_code import describe
from tunefleet_gpuworker.run import setup_checks
from tunefleet_gpuworker.run.builder import Builder
from tunefleet_gpuworker.run.generation import Scorer, prompt_and_reference, render
from tunefleet_gpuworker.state.pins import Pins

_ROWS = 1000
_STAND_IN = "A sample answer."


def _light(config: RunConfig) -> RunConfig:
    """The run without what is slow or needs a GPU, none of which changes its rows."""
    data = config.data.model_copy(
        update={
            "limit": min(config.data.limit or _ROWS, _ROWS),
            "eval_limit": min(config.data.eval_limit or _ROWS, _ROWS),
        }
    )
    skipped = ("precompute_ref_log_probs", "bf16", "fp16", "tf32", "use_liger_kernel", "activation_offloading")
    args = {key: value for key, value in config.args.items() if key not in skipped}
    kwargs = {
        key: value
        for key, value in config.model.kwargs.items()
        if key not in ("quantization_config", "attn_implementation")
    }
    model = (
        config.model
        if config.model.factory
        else config.model.model_copy(update={"quantization": None, "kwargs": kwargs})
    )
    return config.model_copy(update={"data": data, "args": args, "model": model})


def _marked(tokenizer: Any, tokens: list[int], counted: list[bool]) -> str:
    parts = []
    for counts, group in itertools.groupby(zip(tokens, counted, strict=True), key=lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in group])
        parts.append(f"⟦{text}⟧" if counts else text)
    return "".join(parts)


def _indented(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.split("\n"))


def _first_row(config: RunConfig, trainer: Any) -> Iterator[str]:
    tokenizer, rows = trainer.processing_class, trainer.train_dataset
    if config.trainer == "grpo":
        yield "The first prompt as the model sees it. The loss is taken over ⟦what it generates⟧:"
        yield _indented(render(rows[0]["prompt"], tokenizer, **trainer.chat_template_kwargs) + "⟦…⟧")
        return
    batch = trainer.data_collator([trainer._remove_unused_columns(rows)[0]])
    counted = batch["completion_mask"].bool() if "completion_mask" in batch else batch["labels"] != -100
    counted[:, 0] = False  # Nothing comes before the first token, so it is never predicted.
    present = batch.get("attention_mask", torch.ones_like(counted)).bool()
    names = ["first row"] if config.trainer == "sft" else ["first row's chosen answer", "first row's rejected answer"]
    for name, tokens, counts, keep in zip(names, batch["input_ids"], counted, present, strict=False):
        yield f"The {name} as the model sees it. {counts.sum()} of its {keep.sum()} tokens ⟦count towards the loss⟧:"
        yield _indented(_marked(tokenizer, tokens[keep].tolist(), counts[keep].tolist()))


def _rewards(trainer: Any) -> Iterator[str]:
    row = trainer.train_dataset[0]
    text = prompt_and_reference(row)[1] or _STAND_IN
    completion = text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
    tokens = trainer.processing_class(text, add_special_tokens=False)["input_ids"]
    rewards = trainer._calculate_rewards([row], [row["prompt"]], [completion], [tokens])[0]
    for name, reward in zip(trainer.reward_func_names, rewards.tolist(), strict=True):
        yield f"The reward {name} gives {reward:g} for the completion {text!r:.80}."


def _metrics(scorer: Scorer, trainer: Any) -> str:
    prediction, reference = scorer.try_first(trainer)
    return f"The metrics for the prediction {prediction!r:.80} are {scorer.score([prediction], [reference])}."


def _try(builder: Builder, config: RunConfig, warnings: list[str]) -> Iterator[str]:
    setup_checks.require_optimizers_package(config)
    trainer, scorer = builder.trainer(_light(config), replace(Pins.of(config), dtype="auto"))
    trainer.get_train_dataloader()
    warnings += trainer.warnings
    data = trainer.data
    sizes = [
        f"{len(rows)}{' or more' * (len(rows) == _ROWS)} {name} rows"
        for name, rows in (("train", data.train), ("eval", data.eval))
        if rows
    ]
    yield f"{' and '.join(sizes)}."
    for name, function in (
        ("factory", config.model.factory),
        ("data.format", config.data.format),
        ("trainer_kwargs", config.trainer_kwargs),
    ):
        if function:
            yield f"{name} ({function.call}) works."
    yield from _first_row(config, trainer)
    if config.rewards:
        yield from _rewards(trainer)
    if scorer:
        yield _metrics(scorer, trainer)


def _trial_key(config: RunConfig) -> str:
    """Equal for runs of which it is enough to try one."""
    lora = {key: value for key, value in (config.lora or {}).items() if key not in ("r", "lora_alpha", "lora_dropout")}
    package = optimizer_of(config.args).package
    return digest(config.start_key, lora, package and package.module)


def main(store: str) -> None:
    folder = Path(store)
    builder = Builder(FolderStore(folder), folder / "cache")
    configs = list(map(RunConfig.model_validate_json, (folder / "runs.jsonl").read_text().splitlines()))
    groups: dict[str, list[int]] = {}
    for number, config in enumerate(configs, 1):
        groups.setdefault(_trial_key(config), []).append(number)
    shown: dict[str, list[int]] = {}
    warnings: list[str] = []
    problem = None
    for numbers in groups.values():
        try:
            shown.setdefault("\n".join(_try(builder, configs[numbers[0] - 1], warnings)), []).extend(numbers)
        except BaseException as error:  # noqa: BLE001 - Users' code runs in here, and may raise anything.
            problem = f"run {numbers[0]}: {describe(error)}"
            break
    lines = [
        f"\nRun{'s' * (len(runs) > 1)} {', '.join(map(str, sorted(runs)))}: {text}" for text, runs in shown.items()
    ]
    (folder / "report.json").write_text(CheckReport(lines=lines, warnings=warnings, problem=problem).model_dump_json())
