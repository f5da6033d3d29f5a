"""The entry point of ``@task.pytorch``."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from airflow.sdk.bases.decorator import TaskDecorator, task_decorator_factory

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from airflow_mpi_provider.operators import parameters as types


def pytorch_task(
    python_callable: Callable[..., Any] | None = None,
    multiple_outputs: bool | None = None,
    **kwargs: "Unpack[types.OfPyTorch]",
) -> TaskDecorator:
    """Run the decorated function on every rank of a PyTorch job, and return what it returns on rank 0.

    Takes the parameters of `PyTorchJobOperator`, except those that say what to run.
    """
    # Airflow loads this module for every DAG file that uses any provider's decorator.
    from airflow_mpi_provider.decorators.operator import PyTorchFunctionOperator

    return task_decorator_factory(
        python_callable,
        multiple_outputs=multiple_outputs,
        decorated_operator_class=PyTorchFunctionOperator,
        **kwargs,
    )
