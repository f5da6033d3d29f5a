"""Advice that several errors share, or that follows from how a job ended rather than from a message."""

from airflow_mpi_provider.job.stored.status import Cause

MORE_MEMORY = (
    "Raise `memory` in `resources_per_worker`, or use less: smaller batches, fewer data-loader processes, "
    "fewer ranks per pod. Files in /dev/shm count towards the limit."
)
KILLED_WITHOUT_LIMIT = (
    "A node that runs short of memory kills such processes first: look at its events and its kernel's log, "
    "and request what the job uses in `resources_per_worker`. Otherwise look for a watchdog or `kill` in "
    "the program."
)
RENDEZVOUS = (
    "The job never began to train. Check that every rank reaches init_process_group, or every pod its "
    "launcher, and that the pods can reach MASTER_ADDR."
)
SAME_COLLECTIVES = (
    "Check that all ranks make the same collective calls in the same order, and that none lags."
)
ENTRY_POINT = "If the image's entry point sets that up, as NVIDIA's and AWS's do, set `pod.use_entrypoint`."
UNKNOWN = 'Read the task log above this report. `clean_pod_policy="None"` keeps the pods for inspection.'
ABORT_ON_EXCEPTION = (
    "An uncaught exception does not end an mpi4py program: the rank waits for the others in MPI_Finalize. "
    "Start it with `python -m mpi4py script.py`, or use `@task.mpi`, and the job fails at once."
)
CRASH = (
    "This is a crash in native code. Check that the image's libraries were built for its MPI and CUDA "
    "versions. A Python rank prints where it was; in a job without the agent, that needs "
    "PYTHONFAULTHANDLER=1 in `env_vars`."
)
SIGNAL_ADVICE = {
    4: "The node's processor lacks an instruction that the program was built for. Rebuild it, or pick nodes "
    "with `pod.node_selector`.",
    6: CRASH,
    7: "A bus error usually means that /dev/shm is full. Raise `pod.shm_size`.",
    9: MORE_MEMORY,
    11: CRASH,
}

CAUSE_ADVICE = {
    Cause.DISRUPTION: "Set `checkpoints` and save to /checkpoints, so that a restart can resume. "
    "`max_restarts` sets how many restarts there are.",
    Cause.QUEUED_TIMEOUT: "Check the queue's quota and that it exists, or raise `time_limits.queued`.",
    Cause.START_TIMEOUT: "If the job only needs longer to start, raise `time_limits.start`.",
    Cause.RUN_TIMEOUT: "If the job only needs longer, raise `time_limits.run`.",
    Cause.STALL_TIMEOUT: "Check that every rank makes the same collective calls. If the program is only "
    "quiet, print progress or raise `time_limits.stall`.",
    Cause.IDLE_TIMEOUT: "Check that the program uses its GPUs, and does not wait for data or for a rank. "
    "If it only needs longer to prepare or to save, raise `time_limits.idle`.",
    Cause.METRIC: "If the training has diverged, resume from a checkpoint that is older than this value, "
    "and not from one that the ranks saved as they were stopped. Otherwise widen `metric_limits`.",
    Cause.DEADLINE: "If the job only needs longer, raise the task's `execution_timeout`.",
}
