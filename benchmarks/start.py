"""The time from typing `tunefleet run` in a new home to the first step, beside that of a plain TRL script."""

import json
import time

from benchmarks import setting
from support.fleets import write_spec


def main() -> None:
    options = setting.parser(__doc__, setting.SMOLLM).parse_args()
    spec, plain, ours = setting.spec(options, "cold", max_steps=1), [], []
    for _ in range(options.repeats):
        began = time.time()
        plain.append(setting.plain_script(options, spec)[0]["first_step_at"] - began)
        with setting.home(options) as fleet:
            path, began = write_spec(fleet.home, spec), time.time()
            (run,) = json.loads(fleet.cli("run", path, "--json", "--history").stdout)["runs"]
            ours.append(run["chunks"][0]["first_step_at"] - began)
    baseline = setting.show("A plain script", plain, "s")
    print(f"  {setting.show('tunefleet run', ours, 's') / baseline:.2f} times as long")


if __name__ == "__main__":
    main()
