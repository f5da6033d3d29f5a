"""Multi-node training from Apache Airflow.

Provider discovery imports this module in every Airflow process, so the public classes load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any, NewType

if TYPE_CHECKING:
    from airflow_mpi_provider.hooks.training_job import TrainingJobHook as TrainingJobHook
    from airflow_mpi_provider.operators.chainer import ChainerJobOperator as ChainerJobOperator
    from airflow_mpi_provider.operators.manifest import TrainingJobOperator as TrainingJobOperator
    from airflow_mpi_provider.operators.mpi import MPIJobOperator as MPIJobOperator
    from airflow_mpi_provider.operators.mxnet import MXNetJobOperator as MXNetJobOperator
    from airflow_mpi_provider.operators.pytorch import PyTorchJobOperator as PyTorchJobOperator
    from airflow_mpi_provider.sensors.training_job import ChainerJobSensor as ChainerJobSensor
    from airflow_mpi_provider.sensors.training_job import MPIJobSensor as MPIJobSensor
    from airflow_mpi_provider.sensors.training_job import MXNetJobSensor as MXNetJobSensor
    from airflow_mpi_provider.sensors.training_job import PyTorchJobSensor as PyTorchJobSensor
    from airflow_mpi_provider.sensors.training_job import TrainingJobSensor as TrainingJobSensor

__version__ = "0.2.0"

Template = NewType("Template", str)
"""Tells a type checker that text is a template, where a parameter takes only certain words."""

_MODULES = {
    "ChainerJobOperator": "operators.chainer",
    "ChainerJobSensor": "sensors.training_job",
    "MPIJobOperator": "operators.mpi",
    "MPIJobSensor": "sensors.training_job",
    "MXNetJobOperator": "operators.mxnet",
    "MXNetJobSensor": "sensors.training_job",
    "PyTorchJobOperator": "operators.pytorch",
    "PyTorchJobSensor": "sensors.training_job",
    "TrainingJobHook": "hooks.training_job",
    "TrainingJobOperator": "operators.manifest",
    "TrainingJobSensor": "sensors.training_job",
}
__all__ = [*_MODULES, "Template"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
