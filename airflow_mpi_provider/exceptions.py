"""The ways a training task fails, as classes that callbacks and retry policies can tell apart."""

from collections.abc import Mapping
from typing import Any


class TrainingJobError(Exception):
    """Base of every error of this package.

    ``job`` is what the task would have returned (name, namespace, state, …), if a job had been created.
    """

    def __init__(self, message: str, job: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.job = job

    @property
    def failure(self) -> Mapping[str, Any] | None:
        """``{cause, summary, rank, pod, node}``, if a job had been created and has ended."""
        return self.job.get("failure") if self.job else None


class InvalidJobError(TrainingJobError):
    """The job cannot run as described. Trying again will not help, so Airflow's retries are skipped."""


class ClusterError(TrainingJobError):
    """The cluster cannot be reached, refuses us, or lacks something that the job needs."""


class JobFailedError(TrainingJobError):
    """The program failed, or its job was deleted."""


class JobDisruptedError(TrainingJobError):
    """Eviction, preemption or node loss ended the job, and no restart is left."""


class JobTimeoutError(TrainingJobError):
    """One of the job's time limits, or the task's ``execution_timeout``, passed."""


def public_name(error: BaseException) -> str:
    """The name of the nearest of these classes, or else of the error's own class."""
    ours = (cls.__name__ for cls in type(error).__mro__ if cls.__module__ == __name__)
    return next(ours, type(error).__name__)
