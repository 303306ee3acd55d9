"""Made-up evaluations whose true differences are known, to count how often the ties are wrong."""

import itertools
from dataclasses import dataclass

import numpy

from tunefleet_common.statistics.differences import differences_to
from tunefleet_common.statistics.resampling import Estimate, Prompts


def users_estimate(values, combine=numpy.mean, rows_per_prompt=1, resamples=None):
    """Of a user's function that counts each prompt once, however many rows it has. `values` has one for each prompt."""
    prompts = Prompts([f"prompt {row // rows_per_prompt}" for row in range(len(values) * rows_per_prompt)])
    halves = itertools.islice(prompts.halves(), resamples)
    scores = numpy.array([combine(values[numpy.unique(prompts.of_row[rows])]) for rows in halves])
    return Estimate(combine(values), prompts.deviations_of_halves(scores, combine(values)), len(values))


@dataclass(frozen=True)
class Task:
    """A row's value is its prompt's difficulty, plus the run's luck with that prompt and with the row."""

    prompts: int = 200
    rows_per_prompt: int = 1
    is_accuracy: bool = False
    seeds: int = 1
    seed_spread: float = 0
    """The standard deviation of a seed's own effect, in standard errors of one run's score."""
    erratic: float = 1
    """How many times `seed_spread` the first configuration has."""
    by_halves: bool = False
    """Whether the prompts are resampled as for a user's metric."""

    def statistics(self, random, qualities):
        """By configuration, seed and row: a sum and a count."""
        runs, rows = (len(qualities), self.seeds), (self.prompts, self.rows_per_prompt)
        spreads = numpy.full((runs[0], 1), self.seed_spread / self.prompts**0.5)
        spreads[0] *= self.erratic
        effects = numpy.reshape(qualities, (-1, 1)) + spreads * random.normal(size=runs)
        luck = 0.8 * random.normal(size=(*runs, self.prompts, 1)) + 0.6 * random.normal(size=runs + rows)
        values = effects[..., None, None] + 2 * random.normal(size=(self.prompts, 1)) + luck
        tokens = numpy.ones(rows) if self.is_accuracy else random.integers(5, 60, size=rows)
        sums = (values > 0 if self.is_accuracy else values) * tokens
        return numpy.stack([sums, numpy.broadcast_to(tokens, sums.shape)], axis=-1).reshape(*runs, -1, 2)

    def tied(self, random, qualities):
        """Whether each configuration ties with the one that scored highest, and which one that is."""
        prompts = Prompts(
            [f"prompt {row // self.rows_per_prompt}" for row in range(self.prompts * self.rows_per_prompt)]
        )
        estimates = [
            [prompts.estimate("ratio", run, self.by_halves) for run in seeds]
            for seeds in self.statistics(random, qualities)
        ]
        best = int(numpy.argmax([numpy.mean([run.score for run in seeds]) for seeds in estimates]))
        tied = [each.is_tie for each in differences_to(estimates[best], estimates[:best] + estimates[best + 1 :])]
        return [*tied[:best], True, *tied[best:]], best

    def quality_for_a_lead(self, standard_errors, evaluations):
        """Found by bisection, on the scores of many evaluations, so it owes nothing to the code under test."""
        low, high = 0, 64 / self.prompts**0.5
        for _ in range(9):
            quality, random = (low + high) / 2, numpy.random.default_rng(1)
            sums = numpy.array([self.statistics(random, [quality, 0]).sum(axis=2) for _ in range(evaluations)])
            scores = (sums[..., 0] / sums[..., 1]).mean(axis=2)
            leads = scores[:, 0] - scores[:, 1]
            low, high = (quality, high) if leads.mean() < standard_errors * leads.std() else (low, quality)
        return (low + high) / 2

    def share_left_out(self, configurations, trials):
        """How often a given one of several equal configurations is left out of the tie."""
        random = numpy.random.default_rng(2)
        left_out = ~numpy.array([self.tied(random, [0] * configurations)[0] for _ in range(trials)])
        return left_out.mean() if self.erratic == 1 else max(left_out[:, 0].mean(), left_out[:, 1:].mean())

    def share_found(self, trials, evaluations=2000):
        """How often a real lead of four standard errors between two configurations is found."""
        random, qualities = numpy.random.default_rng(3), [self.quality_for_a_lead(4, evaluations), 0]
        return numpy.mean([self.tied(random, qualities) == ([True, False], 0) for _ in range(trials)])
