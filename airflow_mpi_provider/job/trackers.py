"""Whether a job's pods give W&B one run for all restarts and retries. trackers.sh does that."""

from airflow_mpi_provider.agent.preparation.own_runs import manages_runs
from airflow_mpi_provider.job.spec import function_files
from airflow_mpi_provider.job.spec.job import JobSpec, MpirunSpec

_CHOOSE_A_RUN = frozenset(
    f"WANDB_{name}"
    for name in ("RUN_ID", "RESUME", "RESUME_FROM", "FORK_FROM", "SWEEP_ID", "LAUNCH", "REINIT")
)


def gets_wandb_run(spec: JobSpec) -> bool:
    """Only the probe keeps the ranks from sharing one run, so each must have it and know its number."""
    groups = spec.groups()
    if spec.manifest or not spec.inspect_ranks:
        return False
    # One role's variables count for all, since a rank may inherit those of its launcher.
    if any(_CHOOSE_A_RUN.intersection(group.env_vars) for group in groups):
        return False
    if isinstance(spec, MpirunSpec):
        has_custom_launcher = bool(groups[0].program)
        return not has_custom_launcher
    return spec.kind == "pytorch"


def source_with_own_runs(spec: JobSpec) -> str:
    """What manages its W&B runs itself, of the command and ``files``. A pod looks at the code."""
    for path, file in spec.files.items():
        if manages_runs(file.content):
            return "the function" if path == function_files.CALL else path
    return "the command" if manages_runs(" ".join(spec.program).encode()) else ""
