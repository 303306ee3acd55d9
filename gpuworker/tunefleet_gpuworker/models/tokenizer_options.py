"""Makes `tokenizer_kwargs` take effect, or warns about options that cannot. A tokenizer itself accepts any option."""

import inspect
from collections.abc import Iterator

from transformers import PreTrainedTokenizerBase

from tunefleet_common.errors import shortened, suggest
from tunefleet_common.spec.config import ModelSpec

_READ_FROM_KWARGS = {
    "add_bos_token", "add_eos_token", "add_prefix_space", "additional_special_tokens", "extra_special_tokens",
    "cache_dir", "code_revision", "config", "fix_mistral_regex", "force_download", "from_slow", "gguf_file", "legacy",
    "local_files_only", "max_len", "model_specific_special_tokens", "proxies", "revision", "subfolder",
    "tokenizer_file", "tokenizer_type", "trust_remote_code", "use_fast",
}  # fmt: skip
"""Options that are in no signature, and need not become an attribute."""


def missing_tokens(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Transformers drops `additional_special_tokens` if the tokenizer was saved with `extra_special_tokens`."""
    wanted = spec.tokenizer_kwargs.get("additional_special_tokens") or []
    return [token for token in wanted if isinstance(token, str) and token not in tokenizer.all_special_tokens]


def add_tokens(tokenizer: PreTrainedTokenizerBase, tokens: list[str]) -> None:
    tokenizer.add_special_tokens({"extra_special_tokens": tokens}, replace_extra_special_tokens=False)


def ignored_options(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    """Warnings about a tokenizer that has been loaded as `spec` says."""
    if not spec.tokenizer_kwargs:
        return
    constructors = [vars(kind)["__init__"] for kind in type(tokenizer).__mro__ if "__init__" in vars(kind)]
    parameters = {name for constructor in constructors for name in inspect.signature(constructor).parameters}
    known = {*parameters, *vars(tokenizer), *tokenizer.SPECIAL_TOKENS_ATTRIBUTES, *_READ_FROM_KWARGS}
    for key in [key for key in spec.tokenizer_kwargs if key not in known]:
        hint = "Set args.max_length." if key in ("max_length", "truncation") else suggest(key, known)
        yield f"model.tokenizer_kwargs.{shortened(key)} does nothing: the tokenizer has no such option. {hint}"
    if missing := missing_tokens(spec, tokenizer):
        yield (
            f"The tokens {shortened(', '.join(missing))} of additional_special_tokens have not been added, because the "
            "weights that the run goes on from have no embeddings for them. Start it 'fresh', with a lora of its own."
        )
