"""The ways in which a task's job can run: with the task's own parameters, or with one of ``alternatives``."""

from dataclasses import dataclass

from airflow_mpi_provider.job.spec.job import JobSpec, TaskOptions

DEFAULT_CONNECTION = "kubernetes_default"


@dataclass(frozen=True)
class Alternative:
    number: int
    """0 is the task's own parameters."""
    spec: JobSpec
    kubernetes_conn_id: str | None = None

    @property
    def title(self) -> str:
        return f"alternative {self.number}" if self.number else "the task's own parameters"


@dataclass(frozen=True)
class ParsedTask:
    """A task's parameters, once they are checked."""

    alternatives: tuple[Alternative, ...]
    """In the order in which they are tried. The first has the task's own parameters."""
    options: TaskOptions

    @property
    def spec(self) -> JobSpec:
        return self.alternatives[0].spec

    @property
    def from_airflow(self) -> list[str]:
        """The connections' fields and the Variables that any alternative's ``env_vars`` name."""
        return list(dict.fromkeys(name for each in self.alternatives for name in each.spec.from_airflow))
