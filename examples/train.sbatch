#!/bin/bash
# Trains, and requeues the job at each time limit. From a shell in which `python` has jaxsyn:
#
#   sbatch examples/train.sbatch train --config=orca --workdir=checkpoints/orca
#   sbatch --nodes=2 --gpus-per-node=4 --mem=0 examples/train.sbatch train --config=orca_full
#
# Options before the script's name override those below. Add your site's --partition and --account there.

#SBATCH --job-name=jaxsyn
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append

set -u
MAX_RESTART_COUNT=50

# --signal reaches only the training. If this script gets SIGTERM too, the job was cancelled or Slurm is requeueing it.
ended_by_slurm=false
trap 'ended_by_slurm=true' TERM

srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" python -m "jaxsyn.${1:?specify a training command, then its flags}" "${@:2}"
status=$?

if ((status == 143 && ${SLURM_RESTART_COUNT:-0} < MAX_RESTART_COUNT)) && ! $ended_by_slurm; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
