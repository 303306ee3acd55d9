"""What a host must know of the Slurm job that it runs in, if it runs in one."""

import os
from collections.abc import Mapping


def suffix() -> str:
    """Such as `-job12`, which sets the job apart from others on its node. Empty outside Slurm."""
    job = os.environ.get("SLURM_JOB_ID", "")
    return f"-job{job}" if job.isdecimal() else ""


def thread_limit(environment: Mapping[str, str], workers: int) -> dict[str, str]:
    """The variable that divides the job's CPUs among its workers, unless the user has chosen a number of threads.

    A cluster that does not bind a job to its CPUs lets the job see all of the node's.
    """
    cpus = environment.get("SLURM_CPUS_ON_NODE", "")
    if environment.get("OMP_NUM_THREADS") or not cpus.isdecimal():
        return {}
    return {"OMP_NUM_THREADS": str(max(1, min(int(cpus), len(os.sched_getaffinity(0))) // workers))}
