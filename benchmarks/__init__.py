"""Each module is a command: `python -m benchmarks.NAME`. They share the tests' fleets and tiny models."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", MLFLOW_DISABLE_TELEMETRY="true")
for name in [name for name in os.environ if name.startswith("TUNEFLEET_") or name == "MLFLOW_TRACKING_URI"]:
    del os.environ[name]
