"""Rewards with TRL's signature. Each column of the data comes as a keyword, with a value per completion."""

import re


def last_number(text):
    numbers = re.findall(r"-?\d[\d,]*(?:\.\d+)?", text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def correct(completions, answer, **kwargs):
    texts = [completion[0]["content"] for completion in completions]
    return [float(last_number(text) == last_number(right)) for text, right in zip(texts, answer, strict=True)]


def brief(completion_ids, **kwargs):
    return [1 / len(tokens) for tokens in completion_ids]
