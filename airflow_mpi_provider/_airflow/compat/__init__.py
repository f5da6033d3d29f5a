"""All that touches Airflow's internals or differs between its versions.

Private names are imported only when they are used, so that a DAG file imports under any later Airflow.
"""

import contextlib
from collections.abc import Iterator

import airflow

from airflow_mpi_provider import __version__
from airflow_mpi_provider.exceptions import TrainingJobError

VERSION = tuple(int(part) for part in airflow.__version__.split(".")[:2])


@contextlib.contextmanager
def needed_for(feature: str) -> Iterator[None]:
    """Look up Airflow's private names in this block, and do nothing else in it."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise TrainingJobError(
            f"Airflow {airflow.__version__} lacks what airflow-mpi-provider {__version__} needs for "
            f"{feature}. Upgrade airflow-mpi-provider. ({error})"
        ) from error
