"""Has Ollama split a text into tokens as the model's tokenizer does, as nearly as it can.

Before it merges tokens, a tokenizer splits a text into words. Ollama knows a few such rules, by the patterns of the
`Split` steps in tokenizer.json. GPT-2's rule, which SmolLM2 has too, is not among them. Ollama's default then cuts
"What's" and " +" apart, and the model gets tokens that it was not trained on. Qwen2's rule is much closer.
"""

import json
import re
from pathlib import Path

from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

# The pattern matches all of any text, and "Contiguous" joins the matches. So for Transformers this step does nothing.
_NAMES_QWEN2S_RULE = {
    "type": "Split",
    "pattern": {"Regex": PRETOKENIZE_REGEX},
    "behavior": "Contiguous",
    "invert": False,
}
_OTHER_WAY = "A GGUF from llama.cpp's converter does not have this problem."


def fit_tokenizer(folder: Path) -> list[str]:
    """Returns notes on where Ollama's tokens will still differ."""
    if (folder / "tokenizer.model").exists():  # Ollama reads SentencePiece's own file.
        return []
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_bytes()) if path.exists() else {}
    rule = tokenizer.get("pre_tokenizer") or {}
    steps = rule.get("pretokenizers", [rule])
    kinds = {step.get("type") for step in steps}
    if "ByteLevel" not in kinds:
        return ["Ollama would misread this tokenizer. Copy the base's tokenizer.model here before `ollama create`."]
    if "Split" in kinds:
        return []
    if any(re.search("[0-9]{2}", token) for token in tokenizer["model"]["vocab"] if not token.startswith("<")):
        # Qwen2's rule would cut each number into digits.
        return [f"Ollama splits punctuation into other tokens than this tokenizer, which changes answers. {_OTHER_WAY}"]
    tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [_NAMES_QWEN2S_RULE, *steps]}
    path.write_text(json.dumps(tokenizer, ensure_ascii=False), encoding="utf-8")
    return [f"Ollama may split blank and indented lines into other tokens than this tokenizer. {_OTHER_WAY}"]
