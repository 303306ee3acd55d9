"""Loads a model and its tokenizer from their spec, as a plain script would."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from transformers import (
    AutoConfig,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    set_seed,
)
from transformers.quantizers import AutoQuantizationConfig
from transformers.utils import cached_file
from trl.trainer.utils import create_model_from_path

from tunefleet_common.errors import InputError
from tunefleet_common.spec.config import ModelSpec
from tunefleet_gpuworker.inputs.user_code import UserCode
from tunefleet_gpuworker.models import new_heads, tokenizer_options

SHARED_SEED = 42
"""Seeds a factory's random weights and added tokens' embeddings. Runs share these weights, so no run's seed is used."""
HARMLESS_INITS = (True, False, "gaussian", "orthogonal")
"""The ways to initialize an adapter that leave the base's weights alone."""


@dataclass(frozen=True)
class Recipe:
    """All that decides a model's starting weights."""

    spec: ModelSpec
    dtype: str
    merged: bool = True
    """Whether the spec's adapter is merged into the base. If not, the caller applies the adapter."""
    scorer: bool = False
    """Whether this is a reward model, which is loaded with a sequence classification head."""
    keeps_quantized_base: bool = False
    """Whether an adapter on a quantized base stays a layer of its own, since merging would round it away."""
    trust_remote_code: bool = False
    swaps_layers: bool = True
    """Whether Transformers may swap layers for kernels from the Hub, as the run's process state has it."""
    adds_dropped_tokens: bool = True
    mixed_precision: str | None = None
    """For a sharded model, the dtype to which FSDP2 casts each weight that it gathers."""
    is_sharded: bool = False
    """Whether FSDP2 will shard the model. Then it loads into the host's memory, and goes to the GPU in slices."""

    @property
    def is_made(self) -> bool:
        """Whether the weights are computed (by a factory, quantization or a merge), not just loaded in some dtype."""
        return bool(self.spec.factory or self.spec.is_quantized or self.merges)

    @property
    def merges(self) -> bool:
        return bool(self.spec.adapter) and self.merged

    @property
    def _loads_onto_gpu(self) -> bool:
        """bitsandbytes quantizes on the GPU."""
        return torch.cuda.is_available() and (self.spec.is_quantized or not self.is_sharded)

    def checkpoint_dtype(self) -> torch.dtype:
        config = AutoConfig.from_pretrained(self.spec.name, revision=self.spec.revision, **self._trust())
        return config.dtype or torch.float32

    def _trust(self) -> dict[str, Any]:
        return {"trust_remote_code": self.spec.kwargs.get("trust_remote_code", self.trust_remote_code)}

    def make(self, code: UserCode, seed: int = SHARED_SEED) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        """`seed` is for weights that the checkpoint lacks."""
        spec = self.spec
        if spec.factory:
            set_seed(SHARED_SEED)
            made = code.load_unedited(spec.factory)(**spec.model_dump()["kwargs"])
            if not isinstance(made, tuple | list) or len(made) != 2 or not isinstance(made[0], torch.nn.Module):
                raise InputError(f"{spec.factory.call} returned {made!r:.60}. Make it return (model, tokenizer).")
            model, tokenizer = made
            model = model.cuda() if self._loads_onto_gpu and model.device.type == "cpu" else model
        else:
            set_seed(seed)
            model, tokenizer = self._from_pretrained(), self.tokenizer()
            _grow_embeddings(model, self._embeddings(tokenizer))
        if self.merges:
            model = self._with_frozen_adapter(model)
        if (tokens := tokenizer_options.missing_tokens(spec, tokenizer)) and self._may_add_tokens(model):
            tokenizer_options.add_tokens(tokenizer, tokens)
            _grow_embeddings(model, len(tokenizer))
        return model, tokenizer

    def _with_frozen_adapter(self, model: PreTrainedModel) -> PreTrainedModel:
        adapted = with_adapter(model, self.spec, trainable=False)
        if self.keeps_quantized_base and getattr(model, "is_quantized", False):
            return adapted.get_base_model()
        model = adapted.merge_and_unload()
        for parameter in model.parameters():  # PEFT froze them all.
            parameter.requires_grad_(parameter.is_floating_point())
        return model

    def _may_add_tokens(self, model: PreTrainedModel) -> bool:
        """False if an adapter with its own embeddings is still to be applied, since it would no longer fit."""
        if self.spec.adapter and not self.merges and _holds_embeddings(self.spec, model):
            return False
        return self.adds_dropped_tokens

    def _embeddings(self, tokenizer: PreTrainedTokenizerBase) -> int:
        """How many embeddings the model needs. Some stock tokenizers have a token too many, which TRL leaves alone."""
        spec = self.spec
        if spec.tokenizer or spec.tokenizer_kwargs:
            return len(tokenizer)
        if spec.adapter and (exported := Path(spec.adapter, "tunefleet.json")).is_file():
            return json.loads(exported.read_bytes())["embeddings"]
        return len(tokenizer) if spec.adapter else 0

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """Loads the tokenizer that the spec names, or else the adapter's, or else the model's."""
        spec = self.spec
        name, options = spec.tokenizer, self._trust()
        if name is None:
            name, revision = (
                (spec.adapter, spec.adapter_revision) if _has_tokenizer(spec) else (spec.name, spec.revision)
            )
            options["revision"] = revision
        return AutoTokenizer.from_pretrained(name, **options | spec.model_dump()["tokenizer_kwargs"])

    def _from_pretrained(self) -> PreTrainedModel:
        options = self._trust() | self.spec.model_dump()["kwargs"] | {"revision": self.spec.revision}
        options |= {"dtype": self.dtype, "device_map": {"": 0} if self._loads_onto_gpu else None}
        if self.spec.is_quantized:
            options["quantization_config"] = self._quantization(options.get("quantization_config"))
        if self.scorer:
            return new_heads.load_scorer(self.spec.name, options)
        return create_model_from_path(self.spec.name, **options)

    def _quantization(self, given: dict[str, Any] | None) -> Any:
        if given:
            return AutoQuantizationConfig.from_dict(given)
        if self.spec.quantization == "int8":
            return BitsAndBytesConfig(load_in_8bit=True)
        dtype = self.checkpoint_dtype() if self.dtype == "auto" else self.dtype
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=self.spec.quantization,
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            # FSDP2 shards only floating-point tensors, and a cast to another dtype would change the packed bits.
            bnb_4bit_quant_storage=(self.mixed_precision or dtype) if self.is_sharded else None,
        )


def _grow_embeddings(model: PreTrainedModel, rows: int) -> None:
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if rows <= embeddings.num_embeddings:
        return
    if head is not None and head.weight is not embeddings.weight:
        # A merged adapter may have untied the embeddings and the head, and resizing would tie them again.
        model.config.tie_word_embeddings = False
    set_seed(SHARED_SEED)
    model.resize_token_embeddings(rows)


def _holds_embeddings(spec: ModelSpec, model: PreTrainedModel) -> bool:
    """Whether a weight of the adapter has a row or a column for each of the model's tokens."""
    weights = load_peft_weights(spec.adapter, device="cpu", revision=spec.adapter_revision)
    return any(model.get_input_embeddings().num_embeddings in weight.shape for weight in weights.values())


def _has_tokenizer(spec: ModelSpec) -> bool:
    with contextlib.suppress(OSError):
        if spec.adapter:
            return Path(
                cached_file(spec.adapter, "tokenizer_config.json", revision=spec.adapter_revision) or ""
            ).is_file()
    return False


def with_adapter(model: PreTrainedModel, spec: ModelSpec, trainable: bool) -> PeftModel:
    config = PeftConfig.from_pretrained(spec.adapter, revision=spec.adapter_revision)
    new_heads.fit_adapter(config, model, spec, trainable)
    try:
        return PeftModel.from_pretrained(
            model, spec.adapter, revision=spec.adapter_revision, is_trainable=trainable, config=config
        )
    except (RuntimeError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise InputError(
            f"The adapter {spec.adapter} does not fit {spec.label}: {str(error)[:300]} Name the base it was trained on."
        ) from error


def adapter_writes_into_base(spec: ModelSpec) -> bool:
    """Whether loading the adapter changes the base: it may hold biases or embeddings, or be initialized from it."""
    config = PeftConfig.from_pretrained(spec.adapter, revision=spec.adapter_revision)
    names = load_peft_weights(spec.adapter, device="cpu", revision=spec.adapter_revision)
    return getattr(config, "init_lora_weights", True) not in HARMLESS_INITS or not all(
        "lora_" in name for name in names
    )
