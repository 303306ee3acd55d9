"""The model card's scores. Each is of the exported step, and has its interval or the reason why it has none."""

import re
from collections.abc import Iterator

from tunefleet.display.tables import number
from tunefleet.fleet.api import Api
from tunefleet.operations.export.exported import Exported, ExportOptions
from tunefleet.operations.export.markdown import bullets, paragraphs, table
from tunefleet.operations.predictions import read_predictions
from tunefleet_common.errors import NotFoundError
from tunefleet_common.protocol.messages import Values
from tunefleet_common.protocol.notices import strongest_baseline
from tunefleet_common.protocol.predictions import Predictions
from tunefleet_common.protocol.views import SweepView, badness
from tunefleet_common.spec.comparability import NOT_COMPARABLE
from tunefleet_common.spec.trainers import LOSS_PER_TOKEN
from tunefleet_common.statistics.differences import interval_of
from tunefleet_common.statistics.resampling import Prompts, estimate_of
from tunefleet_common.statistics.wording import FEW_PROMPTS
from tunefleet_common.store.archive import Archive

_NOT_SCORES = ("_runtime", "_per_second", "num_tokens", "_preparation_time")
_SHARES = re.compile(r"eval_((mean_token_)?accuracy|rewards/accuracies|exact_match|rouge_l|(?P<percent>bleu|chrf))")
"""The metrics that lie between 0 and 1, or 0 and 100."""
_ON_EXPORTS = re.compile(r"\b(its|the) export\b")
"""Finds a sweep's warnings that an export is not the model that was scored, as when users' code changes the base."""


def scores_section(reader: Api | Archive, model: Exported, options: ExportOptions) -> str:
    logged = {row.step: _scores_in(row.values) for row in reader.history(model.sweep, model.run.id).rows}
    if scores := logged.get(model.step):
        predictions, why_none = _predictions(reader, model)
        start = {} if model.run.start == "state" else logged.get(0, {})  # The parent's may be of other rows.
        main = _own_scores(model, scores, start, predictions, why_none)
    elif model.record["data"].get("eval") is None:
        main = "There are no scores, because the run had no eval data."
    else:
        main = f"There are no scores, because the run was not evaluated at step {model.step}, which this model is of."
    others = _on_other_data(model)
    caveats = [*_on_rivals(model.sweep, scores or {}), *_caveats(model, options)]
    return paragraphs(main, others, bullets(caveats) if scores or others else None)


def _scores_in(values: Values) -> Values:
    return {name: values[name] for name in values if name.startswith("eval_") and not name.endswith(_NOT_SCORES)}


def _predictions(reader: Api | Archive, model: Exported) -> tuple[Predictions | None, str]:
    """Each eval row's result at the exported step, or else why there is none."""
    try:
        predictions = read_predictions(reader, model.sweep, model.run.id)
    except NotFoundError as error:
        return None, str(error) if not model.run.predictions else "The eval rows' results are gone from the store."
    if predictions.step != model.step:
        return None, f"The eval rows' results were kept only for step {predictions.step}, by which the run is ranked."
    return predictions, ""


def _own_scores(model: Exported, scores: Values, start: Values, predictions: Predictions | None, why_none: str) -> str:
    rows = [
        [name, number(scores[name]), _interval(name, scores[name], predictions), number(start.get(name))]
        for name in sorted(scores, key=lambda name: (name not in model.sweep.objective, name))
    ]
    scored = table(["Metric", f"At step {model.step}", "95% interval", "At step 0"], rows)
    if predictions is None:
        return paragraphs(scored, bullets([f"There are no intervals. {why_none}"]))
    prompts = Prompts(predictions.prompts).count
    about = (
        f"The scores are on {len(predictions.prompts):,} eval rows with {prompts:,} distinct prompts. An interval says "
        "where this model's score on all such prompts is likely to lie. It comes from resampling the prompts, and "
        "leaves out the spread between training seeds."
    )
    return paragraphs(scored, about, "So few prompts give only rough intervals." if prompts < FEW_PROMPTS else None)


def _interval(metric: str, logged: float | None, predictions: Predictions | None) -> str:
    if predictions is None:
        return "none"
    if (estimate := estimate_of(predictions, metric, Prompts(predictions.prompts))) is None:
        if metric == "eval_loss" and LOSS_PER_TOKEN in predictions.statistics:
            return f"none: it is a mean of batches; see {LOSS_PER_TOKEN}"
        if metric in predictions.function_metrics:
            problem = predictions.resampled and predictions.resampled.problem
            return f"none: {problem or 'metrics.function was not called on resamples'}"
        return "none: it is not kept for each row"
    if (interval := interval_of(estimate)) is None:
        return "none: the prompts show no spread"
    around = "" if number(estimate.score) == number(logged) else f", around the rows' own {number(estimate.score)}"
    low, high = interval
    if share := _SHARES.fullmatch(metric):
        low, high = max(low, 0), min(high, 100 if share["percent"] else 1)
    return f"{number(low)} to {number(high)}{around}"


def _on_other_data(model: Exported) -> str | None:
    latest = {
        (evaluation.data_key, name): [evaluation.data, name, number(value)]
        for evaluation in model.sweep.evaluations
        for run in evaluation.runs
        if (run.id, run.step) == (model.run.id, model.step)
        for name, value in _scores_in(run.metrics).items()
    }
    rows = list(latest.values())
    about = "`tunefleet evaluate` has scored this model too. It keeps no rows' results, so these have no intervals."
    return paragraphs(about, table(["Data", "Metric", "Score"], rows)) if rows else None


def _on_rivals(sweep: SweepView, scores: Values) -> Iterator[str]:
    """The strongest baseline, or why the sweep's scores cannot be set beside each other."""
    if unlike := [warning for warning in sweep.warnings if f"{sweep.metric} {NOT_COMPARABLE}" in warning]:
        yield from (f"The sweep has warned: {warning}" for warning in unlike)
        return
    direction = sweep.objective[sweep.metric]
    strongest = strongest_baseline(sweep.runs, direction)
    if strongest is None or sweep.metric not in scores:
        return
    is_beaten = badness(scores[sweep.metric], direction) < badness(strongest.score, direction)
    yield (
        f"The sweep's strongest baseline ({strongest.params['baseline']}) needs no training, and has {sweep.metric} "
        f"{number(strongest.score)}.{'' if is_beaten else ' This model does not beat it.'}"
    )


def _caveats(model: Exported, options: ExportOptions) -> Iterator[str]:
    run, rivals = model.run, sum(not each.is_baseline for each in model.sweep.runs)
    if model.is_merged and model.is_quantized:
        yield (
            "These are the adapter's scores on the quantized base. It has since been merged into an unquantized base, "
            "which makes another model. That model has not been scored."
        )
    elif model.is_merged:
        yield "The adapter was scored before it was merged. Merging rounds the weights."
    if options.is_for_ollama:
        yield "The scores are from Transformers. Ollama rounds the weights to 16 bits."
    if rivals > 1 and run.id == model.sweep.best:
        yield (
            f"This run was named best of {rivals} trained runs, so its score on the data that ranked it is likely to "
            "flatter it."
        )
    if options.step == "best" or model.step == run.selected_step:
        yield "This step was chosen by its score, which is likely to flatter it."
    if run.mean is not None and run.spread is not None:
        yield (
            f"The {run.seeds} seeds of this configuration are ranked with a mean {model.sweep.metric} of "
            f"{number(run.mean)}, and a standard deviation of {number(run.spread)}."
        )
    yield from (f"The sweep has warned: {warning}" for warning in model.sweep.warnings if _ON_EXPORTS.search(warning))
