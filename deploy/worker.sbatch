#!/bin/bash
# Joins the GPUs of a Slurm job to a fleet. Before the time limit it checkpoints the runs, and requeues the job.
#
#   sbatch [SBATCH OPTIONS] deploy/worker.sbatch [OPTIONS OF `tunefleet worker`]
#
# The job takes `tunefleet` from your PATH, and the fleet's settings from your environment or from `.env` in the current
# folder. Put no password here: Slurm keeps a copy of this script. See docs/slurm.md.
#
#SBATCH --job-name=tunefleet
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --output=tunefleet-%j.log
#SBATCH --open-mode=append

set -u

say() { echo "$(date '+%F %T') $*"; }
refuse() {
    echo "error: $*" >&2
    exit 2
}

[[ ${SLURM_JOB_ID:-} ]] || refuse "This is a Slurm job. Start it with: sbatch $0"
((${SLURM_JOB_NUM_NODES:-1} == 1)) || refuse "A job uses one node. For several, submit several jobs, as with --array=1-4."
command -v tunefleet >/dev/null || refuse "tunefleet is not on the PATH. Activate its environment before you run sbatch."

# The workers leave, and the job ends, once they have had no task for this long. 0 keeps them.
export TUNEFLEET_IDLE_SECONDS=${TUNEFLEET_IDLE_SECONDS:-600}
[[ $TUNEFLEET_IDLE_SECONDS =~ ^[0-9]+$ ]] || refuse "TUNEFLEET_IDLE_SECONDS must be a whole number, 0 or more."

# Not every cluster hides the GPUs of other jobs.
if [[ -z ${SLURM_JOB_GPUS:-} ]]; then
    export CUDA_VISIBLE_DEVICES=
elif [[ ${CUDA_VISIBLE_DEVICES:-} ]]; then
    set -- --gpus=all "$@"
else
    refuse "Slurm gave this job GPUs, but did not name them in CUDA_VISIBLE_DEVICES. See Flags in gres.conf."
fi

# Slurm sends USR1 before the time limit. It sends TERM when it ends the job itself, as for scancel and preemption.
worker='' warned_at='' ended_by_slurm='' interrupted=''
stop_worker() {
    interrupted=yes
    [[ -z $worker ]] || kill -TERM "$worker" 2>/dev/null
}
trap 'warned_at=$SECONDS; say "The time limit is near. Checkpointing."; stop_worker' USR1
trap 'ended_by_slurm=yes; say "Slurm is ending the job. Checkpointing."; stop_worker' TERM

say "Job $SLURM_JOB_ID starts on $HOSTNAME, after ${SLURM_RESTART_COUNT:-0} requeues."
tunefleet worker "$@" & # In the background, because bash runs no trap while a command is in the foreground.
worker=$!
[[ -z $interrupted ]] || stop_worker

# A signal cuts `wait` short.
while true; do
    interrupted=''
    wait "$worker"
    status=$?
    [[ $interrupted ]] || break
done
((status >= 0)) || status=143 # Bash loses the status of a worker that the same TERM has killed.
worker=''
say "The worker ended with status $status."

if [[ $ended_by_slurm || -z $warned_at ]]; then
    exit "$status"
fi

job=$SLURM_JOB_ID
# One job of an array has the id of the whole array, by which all would be requeued.
[[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

# A job that is warned before it has had the time to start, and to find itself idle, would requeue for ever.
# A cluster may also send the warning when it preempts the job, which can be at any time.
shortest=$((10#$TUNEFLEET_IDLE_SECONDS + 60))
if ((warned_at < shortest)) && [[ $(scontrol show job "$job") != *PreemptTime=[0-9]* ]]; then
    refuse "The job was warned of its time limit after only $warned_at s, and needs $shortest s to be requeued." \
        "Raise --time, or lower TUNEFLEET_IDLE_SECONDS."
fi

say "Requeueing."
trap - TERM
scontrol requeue Incomplete "$job" # "Incomplete" leaves a job alone that has just been cancelled.
