"""The operators behind ``@task.mpi`` and ``@task.pytorch``."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk.bases.decorator import DecoratedOperator

from airflow_mpi_provider.decorators.call import call_files, from_context
from airflow_mpi_provider.job.spec.function_files import COMMAND
from airflow_mpi_provider.operators.base import BaseTrainingJobOperator
from airflow_mpi_provider.operators.mpi import MPIJobOperator
from airflow_mpi_provider.operators.pytorch import PyTorchJobOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_mpi_provider._airflow.tasks.operator_run import OperatorRun
    from airflow_mpi_provider.job.stored.status import Status


class FunctionOperator(DecoratedOperator, BaseTrainingJobOperator):
    """Runs a function on every rank, and returns rank 0's value. See docs/python.md."""

    custom_operator_name: str
    plain_operator: ClassVar[str]
    must_wait = True
    xcom_push = None
    """Airflow 3.0's decorators read this, though its operators lack it, and never call it."""

    def __init__(self, **kwargs: Any) -> None:
        for name in ("command", "args"):
            if kwargs.get(name) is not None:
                raise TypeError(
                    f"{self.custom_operator_name} runs the function, so it takes no {name}; "
                    f"use {self.plain_operator}"
                )
        super().__init__(**kwargs)

    def job_parameters(self, context: "Context") -> dict[str, Any]:
        from airflow_mpi_provider.job.spec.values import parse_literal

        function = self.python_callable
        args = list(self.op_args)
        kwargs = dict(self.op_kwargs)
        kwargs |= from_context(function, args, kwargs, context)
        given = super().job_parameters(context)
        files = parse_literal(given.get("files") or {})
        # Anything but a mapping is left for validation to refuse.
        if isinstance(files, Mapping):
            files = {**files, **call_files(function, args, kwargs, map(str, files))}
        return given | {"command": COMMAND, "args": (), "files": files}

    def task_value(self, outcome: "Status") -> Any:
        return outcome.result

    def _task_run(self, context: "Context") -> "OperatorRun":
        from airflow_mpi_provider.decorators.function_run import FunctionTask

        self._task = FunctionTask(self, context, self.kind, self.job_parameters)
        return self._task


class MPIFunctionOperator(FunctionOperator, MPIJobOperator):
    custom_operator_name = "@task.mpi"
    plain_operator = MPIJobOperator.__name__
    template_fields: Sequence[str] = (*DecoratedOperator.template_fields, *MPIJobOperator.template_fields)


class PyTorchFunctionOperator(FunctionOperator, PyTorchJobOperator):
    custom_operator_name = "@task.pytorch"
    plain_operator = PyTorchJobOperator.__name__
    template_fields: Sequence[str] = (*DecoratedOperator.template_fields, *PyTorchJobOperator.template_fields)
