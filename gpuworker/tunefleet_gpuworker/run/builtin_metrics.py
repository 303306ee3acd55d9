"""The metrics that a spec can name in `metrics.builtin`, as each prompt's statistics from the usual libraries.

The libraries are imported when they are first used, since NLTK takes a second.
"""

from collections.abc import Callable, Sequence

from tunefleet_common.protocol.predictions import Formula, RowStatistics
from tunefleet_common.spec.config import BuiltinMetric

_OfPrompt = Callable[[str, list[str]], Sequence[float]]
"""Takes a generated text and all the references of its prompt."""


def _bleu() -> _OfPrompt:
    from sacrebleu import BLEU

    metric = BLEU(effective_order=True)  # This changes no count, and keeps sacrebleu from warning.

    def statistics(text: str, references: list[str]) -> Sequence[float]:
        score = metric.sentence_score(text, references)
        return [score.sys_len, score.ref_len, *score.counts, *score.totals]

    return statistics


def _chrf() -> _OfPrompt:
    from sacrebleu import CHRF

    metric = CHRF()
    # No public method gives chrF's counts.
    return lambda text, references: metric._extract_corpus_statistics([text], [[each] for each in references])[0]


def _rouge_l() -> _OfPrompt:
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    scorer = RougeScorer(["rougeL"], tokenizer=DefaultTokenizer())
    return lambda text, references: [scorer.score_multi(references, text)["rougeL"].fmeasure, 1]


def _exact_match() -> _OfPrompt:
    return lambda text, references: [text.strip() in map(str.strip, references), 1]


_METRICS: dict[BuiltinMetric, tuple[Formula, Callable[[], _OfPrompt]]] = {
    "bleu": ("bleu", _bleu),
    "chrf": ("chrf", _chrf),
    "rouge_l": ("ratio", _rouge_l),
    "exact_match": ("ratio", _exact_match),
}


def statistics_of(name: BuiltinMetric, texts: Sequence[str], references: Sequence[list[str]]) -> RowStatistics:
    """A text without references gets zeros, and so does not count. At least one text must have references."""
    formula, make = _METRICS[name]
    of_prompt = make()
    counted = {
        row: [float(value) for value in of_prompt(text, references[row])]
        for row, text in enumerate(texts)
        if references[row]
    }
    zeros = [0.0] * len(next(iter(counted.values())))
    return RowStatistics(formula=formula, values=[counted.get(row, zeros) for row in range(len(texts))])
