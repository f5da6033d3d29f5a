"""``checkpoints``: the volume on which each training has a folder of its own."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Literal

from pydantic import model_validator
from typing_extensions import Self

from airflow_mpi_provider.job.spec.pod_options import SubPath, one_of
from airflow_mpi_provider.job.spec.values import ObjectName, PodPath, Value, any_case
from airflow_mpi_provider.job.stored.tracking import ID_DIGITS, Folder, TaskKey

OWN_PATH = "/checkpoints"
PREVIOUS_PATH = "/previous"
_LONGEST_NAME = 100


class Checkpoints(Value):
    pvc: ObjectName | None = None
    host_path: PodPath | None = None
    sub_path: SubPath | None = None
    previous: bool = False
    resume: Annotated[Literal["unchanged", "always"], any_case("unchanged", "always")] = "unchanged"

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        one_of(self, "pvc", "host_path")
        return self

    @property
    def paths(self) -> tuple[str, ...]:
        """Where pods have its folders."""
        return (OWN_PATH, PREVIOUS_PATH) if self.previous else (OWN_PATH,)

    @property
    def variables(self) -> dict[str, str]:
        """They name those paths, for a program that also runs on the local back end."""
        return {f"AIRFLOW_MPI_{path.lstrip('/').upper()}": path for path in self.paths}

    @property
    def root(self) -> Folder:
        """The folder that holds those of all trainings."""
        return Folder(
            pvc=self.pvc, host_path=self.host_path, sub_path=str(PurePosixPath(self.sub_path or ""))
        )

    def new_folder(self, task: TaskKey | None, unique: str) -> Folder:
        """The folder for a training's checkpoints. Its parent belongs to that training too.

        >>> task = TaskKey(dag_id="nightly", task_id="train", run_id="manual__2027-01-02T03:04", map_index=5)
        >>> Checkpoints(pvc="models").new_folder(task, "abcdef0123").sub_path
        'nightly/train/manual__2027-01-02T03-04-5-abcdef0123/checkpoints'

        :param unique: random digits, which tell it from the folders of other trainings and other Airflows.
        """
        unique = unique[:ID_DIGITS]
        if task is None:
            names = ["jobs", unique]
        else:
            index = f"-{task.map_index}" if task.map_index >= 0 else ""
            names = [_name(task.dag_id), _name(task.task_id), f"{_name(task.run_id)}{index}-{unique}"]
        path = PurePosixPath(self.root.sub_path, *names, "checkpoints")
        return self.root.model_copy(update={"sub_path": str(path)})


def _name(text: str) -> str:
    """One folder's name that any file system takes, and that no shell or Kubernetes expands."""
    return re.sub(r"(?a)[^\w.-]", "-", text)[:_LONGEST_NAME].lstrip(".-") or "_"
