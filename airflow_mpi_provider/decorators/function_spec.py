"""The job of a ``@task.mpi`` function."""

from typing import Any

from airflow_mpi_provider.decorators.call import COMMAND, DIGESTED, PROGRAM
from airflow_mpi_provider.spec.jobs import JobSpec, MPISpec
from airflow_mpi_provider.spec.shipped import File


class FunctionSpec(MPISpec):
    """A job that runs today's on_rank.py, whose text is no part of what makes two jobs equal."""

    @classmethod
    def of(cls, spec: JobSpec) -> "FunctionSpec":
        files = _with_program(spec, PROGRAM.read_text(encoding="utf-8"))
        return cls.model_construct(spec.model_fields_set, **(dict(spec) | files))

    def digest(self) -> str:
        return MPISpec.digest(self.model_copy(update=_with_program(self, DIGESTED)))


def _with_program(spec: JobSpec, text: str) -> dict[str, Any]:
    return {"files": spec.files | {COMMAND[-1]: File(text=text)}}
