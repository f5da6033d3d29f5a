"""What the operators of all kinds share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import BaseOperator

from airflow_mpi_provider._airflow.compat.link import JOB_PAGE
from airflow_mpi_provider.operators.templating import JobTemplating

if TYPE_CHECKING:
    from airflow.sdk import Context
    from typing_extensions import Unpack

    from airflow_mpi_provider._airflow.tasks.operator_run import OperatorRun
    from airflow_mpi_provider.job.stored.status import Status
    from airflow_mpi_provider.operators import parameters as types

_UNSET: Any = ""
"""The default of ``clean_pod_policy``, where None is a policy."""
_TASK_OPTIONS = ("kubernetes_conn_id", "wait", "get_logs", "delete_on_kill")


class BaseTrainingJobOperator(JobTemplating, BaseOperator):
    """Runs one training job to its end. docs/parameters.md describes every parameter.

    A parameter left at None takes its value from ``job_defaults``, or else its default. Parameters are
    checked after templating, all at once, before anything is created.

    The task returns ``{name, namespace, kind, backend, state, restarts, started_at, finished_at, result,
    metrics, gpu_seconds, goodput, failure}``, and fails with a subclass of `TrainingJobError`.
    """

    kind: ClassVar[str | None] = None
    job_fields: ClassVar[tuple[str, ...]] = (
        *("image", "command", "args", "shell", "setup", "working_dir", "env_vars", "resources_per_worker"),
        *("mounts", "files", "code", "pod", "name", "namespace", "labels", "annotations", "clean_pod_policy"),
        *("time_limits", "max_restarts", "backoff_limit", "scheduling", "tensorboard", "network_policy"),
        *("requirements", "restart_on", "log_ranks", "metric_patterns", "progress_pattern"),
        *("job_defaults", "backend", *_TASK_OPTIONS),
    )
    template_fields: Sequence[str] = job_fields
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
        requirements: "types.Requirements" = None,
        pod: "types.Pod" = None,
        name: "types.Name" = None,
        namespace: "types.Namespace" = None,
        labels: "types.Labels" = None,
        annotations: "types.Annotations" = None,
        clean_pod_policy: "types.CleanPodPolicy" = _UNSET,
        time_limits: "types.TimeLimits" = None,
        max_restarts: "types.MaxRestarts" = None,
        restart_on: "types.RestartOn" = None,
        backoff_limit: "types.BackoffLimit" = None,
        log_ranks: "types.LogRanks" = None,
        metric_patterns: "types.MetricPatterns" = None,
        progress_pattern: "types.ProgressPattern" = None,
        scheduling: "types.Scheduling" = None,
        tensorboard: "types.Tensorboard" = None,
        network_policy: "types.NetworkPolicy" = None,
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
        self.image, self.command, self.args, self.shell = image, command, args, shell
        self.setup, self.working_dir, self.env_vars = setup, working_dir, env_vars
        self.resources_per_worker, self.pod = resources_per_worker, pod
        self.mounts, self.files, self.code = mounts, files, code
        self.name, self.namespace, self.labels, self.annotations = name, namespace, labels, annotations
        self.clean_pod_policy, self.time_limits = clean_pod_policy, time_limits
        self.max_restarts, self.backoff_limit, self.scheduling = max_restarts, backoff_limit, scheduling
        self.requirements, self.restart_on, self.log_ranks = requirements, restart_on, log_ranks
        self.metric_patterns, self.progress_pattern = metric_patterns, progress_pattern
        self.tensorboard, self.network_policy = tensorboard, network_policy
        self.job_defaults, self.backend = job_defaults, backend
        self.kubernetes_conn_id, self.deferrable, self.wait = kubernetes_conn_id, deferrable, wait
        self.get_logs, self.delete_on_kill = get_logs, delete_on_kill
        self._task: OperatorRun | None = None

    def job_parameters(self, context: "Context") -> dict[str, Any]:
        """The parameters that were given, after templating."""
        given = {name: value for name in self.job_fields if (value := getattr(self, name)) is not None}
        given |= {"clean_pod_policy": self.clean_pod_policy, "deferrable": self.deferrable}
        if self.clean_pod_policy == _UNSET:
            del given["clean_pod_policy"]
        return given

    def dry_run(self) -> None:
        """Check the parameters as they stand, and print the manifests. It needs no cluster.

        :raises InvalidJobError: as the task would.
        """
        from airflow_mpi_provider._airflow.tasks.dry_run import manifests

        print(manifests(self, self.kind, self.job_parameters({})))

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
        # The trigger crashed or timed out, and Airflow would fail the task with no word to the job.
        with self._task_run(context).stopping_job_on_error():
            return super().resume_execution(next_method, next_kwargs, context)

    def on_kill(self) -> None:
        if self._task:
            self._task.loop.kill()

    def _task_run(self, context: "Context") -> "OperatorRun":
        from airflow_mpi_provider._airflow.tasks.operator_run import OperatorRun

        self._task = OperatorRun(self, context, self.kind, self.job_parameters)
        return self._task
