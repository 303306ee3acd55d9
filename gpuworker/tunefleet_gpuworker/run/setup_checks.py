"""Checks for mistakes that show only once the data, the model and the functions are loaded together."""

import importlib.util
from collections.abc import Iterable, Iterator, Sequence

import torch
from bitsandbytes.nn import Params4bit
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from tunefleet_common.data.chat_traits import chats_in
from tunefleet_common.data.conversations import as_text
from tunefleet_common.data.rows import Shape
from tunefleet_common.errors import InputError, shortened, suggest
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.optimizers import optimizer_of
from tunefleet_gpuworker.inputs.data import Data
from tunefleet_gpuworker.inputs.function_signatures import named_parameters
from tunefleet_gpuworker.inputs.prompts import prompt_and_reference
from tunefleet_gpuworker.inputs.row_survey import each_row
from tunefleet_gpuworker.models import tokenizer_options


def require_optimizers_package(config: RunConfig) -> None:
    name, package = config.args.get("optim"), optimizer_of(config.args).package
    if package and not importlib.util.find_spec(package.module):
        raise InputError(
            f"The optimizer {name} needs a package that this worker lacks. Run `pip install "
            f"{package.name_on_pypi}` where the workers run and restart them, or choose another args.optim."
        )


def require_uncast_packing(models: Iterable[PreTrainedModel], mixed_precision: str) -> None:
    """FSDP2 casts each floating-point weight to the mixed precision, even if its bits are packed 4-bit values."""
    wanted = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(mixed_precision)
    packed = (weight for model in models for weight in model.parameters() if isinstance(weight, Params4bit))
    if wanted and (others := {weight.dtype for weight in packed if weight.is_floating_point()} - {wanted}):
        found, needed = (str(dtype).removeprefix("torch.") for dtype in (others.pop(), wanted))
        raise InputError(
            f"The model's 4-bit weights are packed as {found}, and FSDP2 would corrupt them by a cast to {needed}, "
            f"the mixed precision. Set bnb_4bit_quant_storage to {needed}, or use model.quantization, which does that."
        )


def require_optimizer(config: RunConfig) -> None:
    require_optimizers_package(config)
    name, optimizer = config.args.get("optim"), optimizer_of(config.args)
    needs_gpu = optimizer.needs_gpu or (optimizer.uses_triton and importlib.util.find_spec("triton"))
    if needs_gpu and not torch.cuda.is_available():
        raise InputError(
            f"The optimizer {name} runs only on a GPU, and this worker has none. Choose another args.optim."
        )


def before_training(
    config: RunConfig, data: Data, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> Iterator[str]:
    """Yields warnings, and raises an InputError for what cannot work."""
    shape, name = Shape.of(config), config.model.label
    first_rows = [
        rows[0] for part in data.uniform_parts if (rows := part.train if config.trainer_info.trains else part.eval)
    ]
    read = [column for row in first_rows for column in shape.columns_read(row)]
    has_template = bool(tokenizer.chat_template or config.args.get("chat_template_path"))
    if not has_template and any(chats_in(shape, row) for row in first_rows):
        raise InputError(
            f"The data is chat messages, but the tokenizer of {name} has no chat template. Use plain "
            "text without data.chat, or an instruction-tuned model, or set args.chat_template_path."
        )
    if has_template and any(isinstance(row.get("prompt"), str) for row in first_rows):
        yield (
            f"The prompts are plain text, but {name} has a chat template. Set data.chat to true to "
            f"{'train on' if config.trainer_info.trains else 'treat'} them as a user's and an assistant's messages."
        )
    adds_tokens = config.model.tokenizer_kwargs.keys() & {"additional_special_tokens", "extra_special_tokens"}
    if (
        adds_tokens
        and config.lora is not None
        and not config.lora.keys() & {"modules_to_save", "trainable_token_indices"}
    ):
        yield "LoRA leaves added tokens untrained. Name the embeddings and the head in lora.modules_to_save."
    yield from tokenizer_options.ignored_options(config.model, tokenizer)
    yield from _ignored_args(config, read, model, tokenizer)


def _ignored_args(
    config: RunConfig, columns: Sequence[str], model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> Iterator[str]:
    args = config.args
    if args.get("completion_only_loss") and not {"completion", "input_ids"} & set(columns):
        yield (
            "args.completion_only_loss does nothing, because the rows have no 'prompt' and 'completion'. For chat "
            "messages, set args.assistant_only_loss."
        )
    for key in args.get("generation_kwargs") or ():
        if key not in (known := vars(GenerationConfig())):
            hint = suggest(key, known)
            yield f"args.generation_kwargs.{shortened(key)} does nothing: generate() has no such option. {hint}"
    for key in args.get("chat_template_kwargs") or ():
        if key not in str(tokenizer.chat_template) and key not in named_parameters(tokenizer.apply_chat_template):
            yield f"args.chat_template_kwargs.{shortened(key)} does nothing: the chat template does not use it."
    quantization = getattr(model, "quantization_method", None)
    if config.lora and config.lora.get("use_qalora") and quantization != "gptq":
        yield "lora.use_qalora does nothing, because PEFT has it only for a model that was quantized by GPTQ."


def on_long_examples(data: Data, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    """Nothing cuts a few-shot baseline's prompts, and a model does badly past the length that it was made for."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if data.eval_without_examples is None or data.eval is None or not positions:
        return
    longest = max((as_text(prompt_and_reference(row)[0]) for row in each_row(data.eval)), key=len)
    if (tokens := len(tokenizer(longest, verbose=False)["input_ids"])) > positions:
        yield (
            f"A few-shot baseline has prompts of about {tokens:,} tokens, and the model is made for {positions:,}. "
            "So the baseline may score too low, which flatters the other runs. Take fewer examples."
        )


def on_lost(patches: list[str]) -> Iterator[str]:
    if patches:
        yield (
            f"A callback changed {listed(patches)} in the middle of training, which a snapshot cannot hold. A run "
            "was rebuilt without that, so it may differ from plain TRL. Make the change in on_train_begin."
        )


def on_patching(patches: list[str]) -> str:
    return (
        f"The sweep's code changes {listed(patches)} for the whole process. So that no other run is affected, the "
        "worker starts a new process after each turn, which makes switching slow. Ask for fewer chunks, or change "
        "only the model that the function is given."
    )


def listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (" and more" if names[3:] else "")
