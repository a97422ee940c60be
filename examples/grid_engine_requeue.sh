#!/bin/bash
#$ -S /bin/bash -cwd -V -j y
#$ -l s_rt=23:55:00,h_rt=24:00:00
#$ -notify -r y
# qsub grid_engine_requeue.sh recipe.yaml
#
# Add your site's requests for GPUs and cores.
#
# Grid Engine signals every process of the job: with SIGUSR1 at the soft time limit and before a suspension, and with
# SIGUSR2 before a kill. safetrain saves and exits 75, and exit 99 queues the job again. After `safetrain stop` it
# exits 75 too, and then it creates the file that SAFETRAIN_STOPPED names.
export SAFETRAIN_STOPPED="${TMPDIR:-/tmp}/safetrain-stopped-$JOB_ID-$$"
trap : USR1 USR2 # this script must outlive them
safetrain run "$@"
status=$?

if [ -e "$SAFETRAIN_STOPPED" ]; then
    rm "$SAFETRAIN_STOPPED"
elif [ "$status" -eq 75 ]; then
    exit 99
fi
exit "$status"
