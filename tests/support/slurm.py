"""A Slurm cluster of one node, in a network namespace of its own. It needs root, and Debian's packages."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from support import ROOT
from support.fleets import wait_until

SCRIPT = ROOT / "deploy/worker.sbatch"
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "ip", "unshare", "nsenter")

# The node claims more than the machine may have. Its GPUs are only device files. `linuxproc` signals all of a job's
# processes, which is the hard case. A requeued job waits for `cred_expire`, by default two minutes.
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=100000 Gres=gpu:2
PartitionName=usual Nodes=node Default=YES PriorityTier=1
PartitionName=urgent Nodes=node PriorityTier=2
"""
GRES = "Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n"
# Slurm resolves no address on a machine that has only 127.0.0.1.
NETWORK = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo && exec sleep infinity"


class Cluster:
    def __init__(self, folder, holder):
        self.folder = folder
        self.inside = ["nsenter", f"--target={holder}", "--net", "env", f"SLURM_CONF={folder}/slurm.conf"]

    def run(self, *command, env=None):
        result = subprocess.run([*self.inside, *command], env=env, cwd=self.folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def submit(self, env, *options, arguments=()):
        return self.run("sbatch", "--parsable", *options, SCRIPT, *arguments, env=env)

    def show(self, job):
        return dict(word.partition("=")[::2] for word in self.run("scontrol", "show", "job", job).split())

    def log(self, job):
        path = self.folder / f"tunefleet-{job}.log"
        return path.read_text() if path.exists() else ""

    def wait_for_end(self, job):
        """The job's state, exit status and number of requeues."""
        wait_until(lambda: job not in self.run("squeue", "--noheader", "--format=%A").split(), 300, pause=0.5)
        shown = self.show(job)
        return shown["JobState"], int(shown["ExitCode"].partition(":")[0]), int(shown["Restarts"])

    def cancel_all(self):
        self.run("scancel", "--user=root")
        wait_until(lambda: not self.run("squeue", "--noheader"), pause=0.5)


@contextmanager
def running_cluster(folder):
    assert os.getuid() == 0, "The Slurm tests need root."
    assert all(map(shutil.which, PROGRAMS)), "Run: apt-get install slurmctld slurmd slurm-client munge iproute2"
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=socket.gethostname().partition(".")[0]))
    (folder / "gres.conf").write_text(GRES)
    (key := folder / "munge.key").touch(mode=0o600)
    key.write_bytes(os.urandom(128))
    folder.chmod(0o755)  # munged insists that all can reach its socket.
    with ExitStack() as stack:

        def start(name, *command, **options):
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            process = stack.enter_context(subprocess.Popen(command, **{"stdout": log, "stderr": log} | options))
            stack.callback(process.terminate)
            return process

        holder = start("network", "unshare", "--net", "sh", "-c", NETWORK, stdout=subprocess.PIPE)
        assert holder.stdout.readline(), (folder / "network.log").read_text()
        cluster = Cluster(folder, holder.pid)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "munged", "--foreground", f"--socket={folder}/munge.sock", *files)
        wait_until((folder / "munge.sock").exists, 30)
        start("slurmctld", *cluster.inside, "slurmctld", "-D")
        start("slurmd", *cluster.inside, "slurmd", "-D", "-N", "node")
        wait_until(lambda: cluster.run("sinfo", "--noheader", "--format=%T") == "idle", 60, pause=0.5)
        stack.callback(cluster.cancel_all)
        yield cluster
