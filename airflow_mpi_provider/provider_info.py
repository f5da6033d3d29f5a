"""What Airflow's provider discovery learns about this package."""

from typing import Any

from airflow_mpi_provider import __version__

_PACKAGE = "airflow_mpi_provider"


def _modules(*names: str) -> list[dict[str, Any]]:
    return [{"integration-name": "MPI", "python-modules": [f"{_PACKAGE}.{name}" for name in names]}]


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-mpi-provider",
        "name": "MPI",
        "description": "Multi-node MPI, PyTorch, Chainer and MXNet training on Kubernetes.",
        "versions": [__version__],
        "operators": _modules(
            "operators.mpi", "operators.pytorch", "operators.chainer", "operators.mxnet", "operators.manifest"
        ),
        "sensors": _modules("sensors.training_job"),
        "hooks": _modules("hooks.training_job"),
        "triggers": _modules("triggers.training_job"),
        "task-decorators": [
            {"name": "mpi", "class-name": f"{_PACKAGE}.decorators.mpi.mpi_task"},
            {"name": "pytorch", "class-name": f"{_PACKAGE}.decorators.pytorch.pytorch_task"},
        ],
        "config": {
            "mpi": {
                "description": "Defaults for the operators of airflow-mpi-provider.",
                "options": {
                    "backend": {
                        "description": "Where jobs run unless a task says: auto, kubeflow, native or local.",
                        "version_added": "0.1.0",
                        "type": "string",
                        "example": "native",
                        "default": "auto",
                    },
                    "code_store": {
                        "description": "Object storage for code above 900 KiB, unless a task has code.store.",
                        "version_added": "0.3.0",
                        "type": "string",
                        "example": "s3://aws_default@my-bucket/airflow-mpi",
                        "default": None,
                    },
                    "local_volumes": {
                        "description": "The folder in which the local back end has a folder for each claim. "
                        "If unset, it is airflow-mpi/volumes in the user's cache folder.",
                        "version_added": "0.3.0",
                        "type": "string",
                        "example": "/data/volumes",
                        "default": None,
                    },
                    "min_deferral": {
                        "description": "Seconds that a task stays deferred at least. It must exceed the time "
                        "that the scheduler takes to see a worker exit, or Airflow may fail the task.",
                        "version_added": "0.1.0",
                        "type": "integer",
                        "example": "60",
                        "default": "30",
                    },
                },
            },
        },
    }
