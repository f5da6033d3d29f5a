# Sourced after `setup`: gives W&B one run for all restarts and retries of the training.
if [ -z "${WANDB_RUN_ID-unset}" ]; then
    # This is how a user turns it off. W&B itself refuses an empty id.
    unset WANDB_RUN_ID
elif [ -n "$am_wandb_run" ] && [ -n "${AIRFLOW_MPI_TRAINING_ID-}" ] && [ -s "$am_run/python" ]; then
    am_chosen=${WANDB_RUN_ID+1}${WANDB_RESUME+1}${WANDB_RESUME_FROM+1}${WANDB_FORK_FROM+1}
    am_chosen=$am_chosen${WANDB_SWEEP_ID+1}${WANDB_LAUNCH+1}${WANDB_REINIT+1}
    [ ! -e "$am_run/own-runs" ] || IFS= read -r am_own_runs <"$am_run/own-runs"
    if [ -n "$am_chosen" ]; then
        : The user has chosen the run.
    elif [ -n "$am_own_runs" ]; then
        say "WANDB_RUN_ID is not set for this job, since $am_own_runs seems to manage its W&B runs itself"
    # MPICH would pass a launcher's variables on to workers that have chosen otherwise.
    elif [ -z "$am_transport" ] || [ "${AIRFLOW_MPI_GROUP-}" != launcher ]; then
        export WANDB_RUN_ID="$AIRFLOW_MPI_TRAINING_ID" WANDB_RESUME=allow AIRFLOW_MPI_WANDB_RUN="$AIRFLOW_MPI_TRAINING_ID"
    fi
fi
