"""How often the ties are wrong, on made-up evaluations whose true differences are known."""

import argparse

from support.simulated_scores import Task

TASKS = {
    "Loss, 200 prompts": Task(),
    "Loss, 10 prompts": Task(prompts=10),
    "Loss, 30 prompts of 5 rows each": Task(prompts=30, rows_per_prompt=5),
    "Accuracy, 200 prompts": Task(is_accuracy=True),
    "Accuracy, 20 prompts": Task(prompts=20, is_accuracy=True),
    "Own metric, 200 prompts": Task(by_halves=True),
    "Own metric, 11 prompts": Task(prompts=11, by_halves=True),
    **{
        f"{seeds} seeds, spread {spread}": Task(prompts=50, seeds=seeds, seed_spread=spread)
        for seeds in (2, 3, 5)
        for spread in (0, 1, 5)
    },
    **{f"{seeds} seeds, one erratic": Task(prompts=50, seeds=seeds, seed_spread=1, erratic=5) for seeds in (2, 3)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000, help="With 64 configurations, a tenth as many.")
    trials = parser.parse_args().trials
    print(f"{'':34}{'left out of 2':>15}{'left out of 64':>16}{'lead found':>12}")
    for name, task in TASKS.items():
        of_two, of_many = task.share_left_out(2, trials), task.share_left_out(64, trials // 10)
        print(f"{name:34}{of_two:15.1%}{of_many:16.1%}{task.share_found(trials):12.1%}", flush=True)


if __name__ == "__main__":
    main()
