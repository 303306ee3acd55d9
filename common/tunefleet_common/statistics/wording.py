"""The sentences that say what a difference shows, and what it leaves out."""

import math
from collections.abc import Sequence

FEW_PROMPTS = 30
FEW_PROMPTS_WARNING = "Too few eval rows to tell runs apart with confidence"

NO_ROWS = "There are no intervals, because the results of the best run's eval rows were not kept."
NO_ROWS_KEPT = f"{NO_ROWS} Earlier releases kept none. `tunefleet evaluate` scores the runs again."
SCORE_ON_SAME_ROWS = "`tunefleet evaluate` scores all runs on the same rows, and gives their intervals there."
ONE_SEED = (
    "Each configuration has one seed, so the intervals leave out the spread between seeds. `tunefleet confirm` adds "
    "seeds to the leaders."
)


def few_prompts(count: int) -> list[str]:
    """A warning, if one is due."""
    if count >= FEW_PROMPTS:
        return []
    prompts = "1 distinct prompt" if count == 1 else f"{count} distinct prompts"
    return [f"{FEW_PROMPTS_WARNING}: they hold {prompts}. Evaluate on at least {FEW_PROMPTS}, and better on hundreds."]


def judged_per_token(ranking_metric: str, compared_metric: str) -> str:
    return f"Differences are in {compared_metric}, because TRL's {ranking_metric} moves with the eval batches."


def rounded(value: float, margin: float | None) -> tuple[str, str]:
    """A value and its margin, both to the place of the margin's second digit. The value has a sign."""
    if not margin or margin < abs(value) * 1e-9:  # So small a margin is only rounding error.
        return f"{value:+.3g}" if value else "0", "0"
    places = max(0, 1 - math.floor(math.log10(margin)))
    if places > 7:
        return f"{value:+.2g}", f"{margin:.2g}"
    return f"{value:+.{places}f}", f"{margin:.{places}f}"


def give_or_take(value: float, margin: float | None, metric: str) -> str:
    """Such as "0.120 in eval_reward, give or take 0.034". The size has no sign."""
    size, shown_margin = rounded(abs(value), margin)
    return f"{size.removeprefix('+')} in {metric}" + ("" if margin is None else f", give or take {shown_margin}")


def lead(value: float, margin: float | None, metric: str, rival: str | None = None) -> str:
    """Such as "it trails run 2 by 0.012 in eval_reward, give or take 0.034". `value` is above 0 for a lead."""
    if not value and not margin:
        return f"it has the same {metric}" + (f" as {rival}" if rival else "")
    verb = "leads" if value >= 0 else "trails"
    return " ".join(filter(None, ["it", verb, rival, "by", give_or_take(value, margin, metric)]))


def runs_named(ids: Sequence[int]) -> str:
    """Such as "runs 2, 3 and 7"."""
    if len(ids) == 1:
        return f"run {ids[0]}"
    if len(ids) > 6:
        return f"runs {', '.join(map(str, ids[:5]))} and {len(ids) - 5:,} others"
    return f"runs {', '.join(map(str, ids[:-1]))} and {ids[-1]}"


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]
