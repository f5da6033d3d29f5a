"""Sensors that follow a job which another task, or anyone else, has started."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import BaseSensorOperator, PokeReturnValue

from airflow_mpi_provider._airflow.compat.link import JOB_PAGE
from airflow_mpi_provider._airflow.compat.names import conf

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_mpi_provider._airflow.tasks.sensor_run import SensorRun


class TrainingJobSensor(BaseSensorOperator):
    """Waits for a job to succeed, and returns what its operator would. It never restarts a job.

    :param job: a task's return value, ``{name, namespace}`` of any job, or ``{dag_id, task_id, run_id,
        map_index}``, where DAG and run default to the sensor's own. ``iteration`` names a pass of a loop.
    :param clean_pod_policy: replaces the policy stored on our jobs. Without it, others' jobs stay untouched.
    :param delete_on_kill: whether killing the sensor deletes the job.
    """

    kind: ClassVar[str | None] = None
    template_fields: Sequence[str] = ("job", "kubernetes_conn_id", "clean_pod_policy", "get_logs")
    ui_color = "#e8f0ff"
    operator_extra_links = JOB_PAGE

    def __init__(
        self,
        *,
        job: Any,
        kubernetes_conn_id: str | None = None,
        clean_pod_policy: str | None = None,
        get_logs: bool | str = True,
        delete_on_kill: bool = False,
        deferrable: bool = conf.getboolean("operators", "default_deferrable", fallback=False),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.job = job
        self.kubernetes_conn_id = kubernetes_conn_id
        self.clean_pod_policy = clean_pod_policy
        self.get_logs = get_logs
        self.delete_on_kill = delete_on_kill
        self.deferrable = deferrable
        self._task: SensorRun | None = None

    def poke(self, context: "Context") -> PokeReturnValue:
        value = self._task_run(context).poke()
        return PokeReturnValue(value is not None, value)

    def execute(self, context: "Context") -> Any:
        run = self._task_run(context)
        with run.stopping_job_on_kill():
            if not self.deferrable:
                return super().execute(context)
            if value := run.poke():
                return value
            return run.defer()

    def execute_complete(self, context: "Context", event: Any = None) -> Any:
        return self._task_run(context).resume(event)

    def resume_execution(
        self, next_method: str, next_kwargs: dict[str, Any] | None, context: "Context"
    ) -> Any:
        from airflow_mpi_provider._airflow.compat.deferral import deferred_by_earlier_try

        if deferred_by_earlier_try(context):
            return self.execute(context)
        return super().resume_execution(next_method, next_kwargs, context)

    def on_kill(self) -> None:
        if self._task:
            self._task.kill()

    def _task_run(self, context: "Context") -> "SensorRun":
        from airflow_mpi_provider._airflow.tasks.sensor_run import SensorRun

        if self._task is None or self._task.context is not context:
            self._task = SensorRun(self, context, self.kind, self.job)
        return self._task


class MPIJobSensor(TrainingJobSensor):
    kind = "mpi"


class PyTorchJobSensor(TrainingJobSensor):
    kind = "pytorch"


class ChainerJobSensor(TrainingJobSensor):
    kind = "chainer"


class MXNetJobSensor(TrainingJobSensor):
    kind = "mxnet"
