"""The time and peak memory of reading JSON Lines, at 100 MB and 1 GB, beside a bare loop over `json.loads`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BARE = "import json, sys\nfor line in open(sys.argv[1], encoding='utf-8'): json.loads(line)"


def write_rows(path: Path, size: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        number = written = 0
        while written < size:
            number += 1
            row = {"prompt": f"Café order {number}: " + "one more cup, " * 25, "completion": "noted " * 60}
            written += file.write(json.dumps(row, ensure_ascii=False) + "\n")


def measure(*arguments: str) -> str:
    began = time.monotonic()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return f"{time.monotonic() - began:6.1f} s {usage.ru_maxrss / 1024:5.0f} MB"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        for megabytes in (100, 1000):
            write_rows(path, megabytes * 10**6)
            ours, bare = measure("-m", "tunefleet", "data", str(path)), measure("-c", BARE, str(path))
            print(f"{megabytes:5} MB   tunefleet data: {ours}   bare loop: {bare}")


if __name__ == "__main__":
    main()
