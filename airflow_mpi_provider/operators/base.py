"""What the operators of all kinds share."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import BaseOperator

from airflow_mpi_provider._airflow.compat.link import JOB_PAGE
from airflow_mpi_provider._airflow.compat.mapped_methods import PartialWithMethod
from airflow_mpi_provider.operators.templating import JobTemplating

if TYPE_CHECKING:
    from airflow.sdk import Context
    from typing_extensions import Unpack

    from airflow_mpi_provider._airflow.tasks.operator_run import OperatorRun
    from airflow_mpi_provider.job.stored.status import Status
    from airflow_mpi_provider.operators import parameters as types

_UNSET: Any = ""
"""The default of ``clean_pod_policy``, where None is a policy."""


def job_fields_of(constructor: Callable[..., None]) -> tuple[str, ...]:
    """The names of a constructor's own parameters, in order. All but ``deferrable`` are job fields."""
    parameters = inspect.signature(constructor).parameters.values()
    names = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    return tuple(name for name in names if name != "deferrable")


def _dry_run(
    task: Any, params: Mapping[str, Any] | None = None, *, logical_date: datetime | None = None
) -> list[dict[str, Any]]:
    from airflow_mpi_provider._airflow.tasks.dry_run.check import dry_run

    return dry_run(task, params, logical_date)


class BaseTrainingJobOperator(JobTemplating, BaseOperator):
    """Runs one training job to its end. docs/parameters.md describes every parameter.

    A parameter left at None takes its value from ``job_defaults``, or else its default. Parameters are
    checked after templating, all at once, before anything is created.

    The task returns the mapping that docs/healing.md describes, with ``result``, ``metrics`` and
    ``checkpoints`` among its keys. It fails with a subclass of `TrainingJobError`.
    """

    kind: ClassVar[str | None] = None
    must_wait: ClassVar[bool] = False
    """Whether the task has no value without its job's result, and so refuses ``wait=False``."""
    ui_color = "#dbe9ff"
    operator_extra_links = JOB_PAGE

    def __init__(
        self,
        *,
        image: "types.Image" = None,
        command: "types.Command" = None,
        args: "types.Args" = None,
        shell: "types.Shell" = None,
        setup: "types.Setup" = None,
        working_dir: "types.WorkingDir" = None,
        env_vars: "types.EnvVars" = None,
        resources_per_worker: "types.ResourcesPerWorker" = None,
        mounts: "types.Mounts" = None,
        files: "types.Files" = None,
        code: "types.Code" = None,
        checkpoints: "types.Checkpoints" = None,
        pod: "types.Pod" = None,
        name: "types.Name" = None,
        namespace: "types.Namespace" = None,
        labels: "types.Labels" = None,
        annotations: "types.Annotations" = None,
        clean_pod_policy: "types.CleanPodPolicy" = _UNSET,
        time_limits: "types.TimeLimits" = None,
        max_restarts: "types.MaxRestarts" = None,
        backoff_limit: "types.BackoffLimit" = None,
        scheduling: "types.Scheduling" = None,
        tensorboard: "types.Tensorboard" = None,
        network_policy: "types.NetworkPolicy" = None,
        requirements: "types.Requirements" = None,
        restart_on: "types.RestartOn" = None,
        log_ranks: "types.LogRanks" = None,
        metric_patterns: "types.MetricPatterns" = None,
        metric_limits: "types.MetricLimits" = None,
        progress_pattern: "types.ProgressPattern" = None,
        inspect_ranks: "types.InspectRanks" = None,
        alternatives: "types.Alternatives" = None,
        job_defaults: "types.JobDefaults" = None,
        backend: "types.Backend" = None,
        kubernetes_conn_id: "types.KubernetesConnId" = None,
        deferrable: bool | None = None,
        wait: "types.Wait" = None,
        get_logs: "types.GetLogs" = None,
        delete_on_kill: "types.DeleteOnKill" = None,
        **kwargs: "Unpack[types.Base]",
    ) -> None:
        super().__init__(**kwargs)
        self.image = image
        self.command = command
        self.args = args
        self.shell = shell
        self.setup = setup
        self.working_dir = working_dir
        self.env_vars = env_vars
        self.resources_per_worker = resources_per_worker
        self.mounts = mounts
        self.files = files
        self.code = code
        self.checkpoints = checkpoints
        self.pod = pod
        self.name = name
        self.namespace = namespace
        self.labels = labels
        self.annotations = annotations
        self.clean_pod_policy = clean_pod_policy
        self.time_limits = time_limits
        self.max_restarts = max_restarts
        self.backoff_limit = backoff_limit
        self.scheduling = scheduling
        self.tensorboard = tensorboard
        self.network_policy = network_policy
        self.requirements = requirements
        self.restart_on = restart_on
        self.log_ranks = log_ranks
        self.metric_patterns = metric_patterns
        self.metric_limits = metric_limits
        self.progress_pattern = progress_pattern
        self.inspect_ranks = inspect_ranks
        self.alternatives = alternatives
        self.job_defaults = job_defaults
        self.backend = backend
        self.kubernetes_conn_id = kubernetes_conn_id
        self.deferrable = deferrable
        self.wait = wait
        self.get_logs = get_logs
        self.delete_on_kill = delete_on_kill
        self._task: OperatorRun | None = None

    job_fields: ClassVar[tuple[str, ...]] = job_fields_of(__init__)
    """The parameters that are templated, and then passed on for validation."""
    template_fields: Sequence[str] = job_fields

    def job_parameters(self, context: "Context") -> dict[str, Any]:
        """All that describes the job and how to wait for it."""
        return self.given_parameters()

    def given_parameters(self) -> dict[str, Any]:
        """The parameters that were given, after templating."""
        given = {}
        for name in self.job_fields:
            value = getattr(self, name)
            if value is not None:
                given[name] = value
        if self.clean_pod_policy == _UNSET:
            given.pop("clean_pod_policy", None)
        else:
            given["clean_pod_policy"] = self.clean_pod_policy
        given["deferrable"] = self.deferrable
        return given

    def dry_run(  # type: ignore[override]
        self, params: Mapping[str, Any] | None = None, *, logical_date: datetime | None = None
    ) -> list[dict[str, Any]]:
        """Check the task as `check_dag` does, and print and return its manifests. It needs no cluster.

        :raises InvalidJobError: with all of the task's mistakes.
        """
        return _dry_run(self, params, logical_date=logical_date)

    partial = PartialWithMethod("dry_run", _dry_run)

    def task_value(self, outcome: "Status") -> Any:
        return outcome.summary()

    def execute(self, context: "Context") -> Any:
        return self.task_value(self._task_run(context).execute())

    def execute_complete(self, context: "Context", event: Any = None) -> Any:
        return self.task_value(self._task_run(context).resume(event))

    def resume_execution(
        self, next_method: str, next_kwargs: dict[str, Any] | None, context: "Context"
    ) -> Any:
        from airflow_mpi_provider._airflow.compat.deferral import deferred_by_earlier_try

        if deferred_by_earlier_try(context):
            return self.execute(context)
        if next_method != "__fail__":
            return super().resume_execution(next_method, next_kwargs, context)
        # The trigger crashed or timed out, and Airflow would fail the task without stopping the job.
        with self._task_run(context).stopping_job_on_error():
            return super().resume_execution(next_method, next_kwargs, context)

    def on_kill(self) -> None:
        if self._task:
            self._task.loop.kill()

    def _task_run(self, context: "Context") -> "OperatorRun":
        from airflow_mpi_provider._airflow.tasks.operator_run import OperatorRun

        self._task = OperatorRun(self, context, self.kind, self.job_parameters)
        return self._task
