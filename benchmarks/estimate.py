"""What `tunefleet estimate` says of a sweep, beside the time that `tunefleet run` then takes. Each gets a new home."""

import json
import time
from pathlib import Path

from benchmarks import setting

DEMO = Path(__file__).parents[1] / "examples/orders/sweep.yaml"


def main() -> None:
    parser = setting.parser(__doc__, setting.SMOLLM)
    parser.add_argument("spec", nargs="?", type=Path, default=DEMO)
    options = parser.parse_args()
    arguments, said, taken = (options.spec, "--set", f"model={options.model}"), [], []
    for _ in range(options.repeats):
        with setting.home(options) as fleet:
            said.append(json.loads(fleet.cli("estimate", *arguments, "--json").stdout)["seconds"])
        with setting.home(options) as fleet:
            began = time.monotonic()
            fleet.cli("run", *arguments, seconds=None)
            taken.append(time.monotonic() - began)
    print(f"  {setting.show('Estimated', said, 's') / setting.show('Taken', taken, 's') - 1:+.0%}")


if __name__ == "__main__":
    main()
