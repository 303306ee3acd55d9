"""How often racing drops a run that is as good as any, and how many answers it saves, on made-up scores."""

import numpy

from support.races import Race, right_answers

PROMPTS, TRIALS = 1000, 400
CASES = {
    "2 equal runs": [0.5] * 2,
    "16 equal runs": [0.5] * 16,
    "16 runs from 70% down to 40%": numpy.linspace(0.7, 0.4, 16).tolist(),
}


def main() -> None:
    for name, accuracies in CASES.items():
        chance = numpy.random.default_rng(0)
        outcomes = [Race(right_answers(accuracies, PROMPTS, chance)).finish() for _ in range(TRIALS)]
        best = [number for number, accuracy in enumerate(accuracies) if accuracy == max(accuracies)]
        dropped = numpy.mean([each[number][0] == "pruned" for each in outcomes for number in best])
        answered = numpy.mean([step / PROMPTS for each in outcomes for _, step in each])
        print(f"{name}: a best run is dropped in {dropped:.2%} of cases, and {answered:.0%} of the answers are made")


if __name__ == "__main__":
    main()
