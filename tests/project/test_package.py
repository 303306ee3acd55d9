"""What users install."""

import json
import subprocess
import sys

from support import ROOT
from support.fleets import write_spec


def test_the_wheel_runs_a_sweep_outside_the_checkout(new_fleet, spec, tmp_path):
    target = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target]
    subprocess.run([*install, ROOT], check=True)
    assert (target / "tunefleet_dashboard/static/page.html").exists()
    fleet = new_fleet(PYTHONPATH=str(target))
    spec["lora"] = spec["lora"] | {"target_modules": {"choice": [["q_proj"], ["absent"]]}}
    result = fleet.cli("run", write_spec(tmp_path, spec), "--workers", 1, "--json", cwd=tmp_path, expect=1)
    assert [run["state"] for run in json.loads(result.stdout)["runs"]] == ["completed", "failed"]
    # The failed run's traceback shows which copy of the code trained.
    assert f"{target}/tunefleet_gpuworker/" in fleet.cli("logs", spec["name"], 2).stdout
