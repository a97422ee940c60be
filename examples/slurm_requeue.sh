#!/bin/bash
#SBATCH --nodes=1 --gpus-per-node=4 --time=24:00:00
#SBATCH --ntasks-per-node=1 --cpus-per-task=16
#SBATCH --requeue --open-mode=append
#SBATCH --signal=B:USR1@300
# sbatch slurm_requeue.sh recipe.yaml
#
# The one task is the launcher, so its cores serve all ranks. Allow 4 for each GPU: the rank, its 2 loader workers,
# and the threads of NCCL and of saving.
#
# Five minutes before the time limit, SLURM signals this script, which passes that on. safetrain saves and exits 75,
# and the job queues again. The next run of the same command resumes. After `safetrain stop` it exits 75 too, and then
# it creates the file that SAFETRAIN_STOPPED names.
#
# There is no srun here. Once the kernel has killed any process for memory, srun exits 1, whatever the run did after it.
export SAFETRAIN_STOPPED="${TMPDIR:-/tmp}/safetrain-stopped-$SLURM_JOB_ID-$$"
trap 'kill -USR1 "$launcher"; signalled=yes' USR1 TERM
safetrain run "$@" &
launcher=$!

# A signal ends the wait early.
signalled=yes
while [ "$signalled" = yes ]; do
    signalled=no
    wait "$launcher"
    status=$?
done

if [ -e "$SAFETRAIN_STOPPED" ]; then
    rm "$SAFETRAIN_STOPPED"
elif [ "$status" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
