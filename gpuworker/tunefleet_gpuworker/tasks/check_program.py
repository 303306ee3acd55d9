"""The program behind `tunefleet check`: builds a spec's trainers and calls its functions, without training.

The argument is a folder that serves as the store.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tunefleet_common.protocol.messages import CheckReport
from tunefleet_common.spec.batches import splits_batches, train_batch
from tunefleet_common.spec.config import ModelSpec, RunConfig
from tunefleet_common.spec.optimizers import optimizer_of
from tunefleet_common.spec.strict import digest
from tunefleet_common.store import FolderStore
from tunefleet_gpuworker.inputs.prompts import prompt_and_reference, render
from tunefleet_gpuworker.inputs.user_code import describe
from tunefleet_gpuworker.run import setup_checks
from tunefleet_gpuworker.run.builder import Builder
from tunefleet_gpuworker.run.generation_metrics import GenerationMetrics
from tunefleet_gpuworker.run.text_generation import Writer
from tunefleet_gpuworker.state.pins import Pins
from tunefleet_gpuworker.tasks.evaluate import LOSS_OF_EXAMPLES
from tunefleet_gpuworker.trainers.mixture_preview import mixture_preview
from tunefleet_gpuworker.trainers.registry import ADAPTERS

_ROWS = 1000


def _on_one_device(config: RunConfig) -> RunConfig:
    """The config for one process, with the batches of all its devices together. GRPO's rules count those."""
    if config.devices_per_run == 1:
        return config
    args = {key: value for key, value in config.args.items() if not key.startswith(("fsdp", "ddp_"))}
    if not splits_batches(config) or config.trainer_info.generates:
        args["per_device_train_batch_size"] = train_batch(config).per_device * config.devices_per_run
        if "per_device_eval_batch_size" in args:
            args["per_device_eval_batch_size"] *= config.devices_per_run
    return config.model_copy(update={"args": args, "devices_per_run": 1})


def _light(config: RunConfig) -> RunConfig:
    """The config with few rows, and without the options that are slow or need a GPU. No row's content changes."""
    data = config.data.model_copy(
        update={
            "limit": min(config.data.limit or _ROWS, _ROWS),
            "eval_limit": min(config.data.eval_limit or _ROWS, _ROWS),
        }
    )
    need_gpu = ("bf16", "fp16", "tf32", "use_liger_kernel", "activation_offloading")
    skipped = need_gpu + (ADAPTERS[config.trainer].args_skipped_by_check if config.trainer_info.trains else ())
    args = {key: value for key, value in config.args.items() if key not in skipped}
    return config.with_models(_light_model).model_copy(update={"data": data, "args": args})


def _light_model(model: ModelSpec) -> ModelSpec:
    if model.factory:
        return model
    need_gpu = ("quantization_config", "attn_implementation")
    kwargs = {key: value for key, value in model.kwargs.items() if key not in need_gpu}
    return model.model_copy(update={"quantization": None, "kwargs": kwargs})


def _describe_metrics(generation_metrics: GenerationMetrics, writer: Writer) -> str:
    prediction, values = generation_metrics.try_first(writer)
    return f"The metrics for the prediction {prediction!r:.80} are {values}."


def _try_answering(builder: Builder, config: RunConfig, warnings: list[str]) -> Iterator[str]:
    run = builder.answering(_light(config), replace(Pins.of(config), dtype="auto"))
    warnings += run.warnings
    rows = run.metrics.rows
    yield f"{len(rows)}{' or more' * (len(rows) == _ROWS)} eval rows, with {run.total_steps} different prompts."
    yield f"The first prompt is {run.metrics.generate.rendered_prompt(run.writer.tokenizer, rows[0])[0]!r}."
    yield _describe_metrics(run.metrics, run.writer)


def _try_baseline(builder: Builder, config: RunConfig, warnings: list[str]) -> Iterator[str]:
    trainer, _ = builder.trainer(_light(config), replace(Pins.of(config), dtype="auto"))
    data = trainer.inputs.data
    if data.eval is None or data.eval_without_examples is None:
        yield "The starting model is scored as it is."
        return
    if not trainer.scores_only_answers:
        warnings.append(LOSS_OF_EXAMPLES)
    prompt = render(prompt_and_reference(data.eval[0])[0], trainer.processing_class)
    yield f"The first prompt, with its examples, is {prompt!r}."


def _try_training(builder: Builder, config: RunConfig, warnings: list[str]) -> Iterator[str]:
    setup_checks.require_optimizers_package(config)
    trainer, generation_metrics = builder.trainer(_light(config), replace(Pins.of(config), dtype="auto"))
    trainer.get_train_dataloader()
    warnings += trainer.warnings
    data = trainer.inputs.data
    sizes = [
        f"{len(rows)}{' or more' * (len(rows) == _ROWS)} {name} rows"
        for name, rows in (("train", data.train), ("eval", data.eval))
        if rows
    ]
    yield f"{' and '.join(sizes)}."
    if any(len(rows) == _ROWS for rows in (data.train, data.eval) if rows):
        yield f"The first {_ROWS} have been tried with the tokenizer. A run looks at all rows, and may warn of more."
    yield from mixture_preview(config, data, trainer)
    for name, function in (
        ("factory", config.model.factory),
        *config.data.formats.items(),
        ("trainer_kwargs", config.trainer_kwargs),
        ("trainer.class", config.trainer_class),
    ):
        if function:
            yield f"{name} ({function.call}) works."
    yield from trainer.preview()
    if generation_metrics:
        yield _describe_metrics(generation_metrics, Writer.of(trainer))


def _try(builder: Builder, config: RunConfig, warnings: list[str]) -> Iterator[str]:
    if not config.trainer_info.trains:
        return _try_answering(builder, config, warnings)
    return (_try_baseline if config.baseline else _try_training)(builder, config, warnings)


def _trial_key(config: RunConfig) -> str:
    """Equal for runs that are so alike that checking one of them is enough."""
    lora = {key: value for key, value in (config.lora or {}).items() if key not in ("r", "lora_alpha", "lora_dropout")}
    package = optimizer_of(config.args).package
    return digest(config.start_key, lora, package and package.module)


def main(store: str) -> None:
    folder = Path(store)
    builder = Builder(FolderStore(folder), folder / "cache")
    written = (folder / "runs.jsonl").read_text().splitlines()
    configs = [_on_one_device(RunConfig.model_validate_json(line)) for line in written]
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
