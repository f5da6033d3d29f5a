"""The frame of a job that comes from a manifest."""

from dataclasses import dataclass, field
from typing import Any

from airflow_mpi_provider.render.frame import Frame
from airflow_mpi_provider.render.plan import Manifest
from airflow_mpi_provider.spec.tracking import Record


@dataclass(frozen=True)
class ManifestFrame(Frame):
    written: Manifest = field(default_factory=dict)
    """The metadata of the manifest's job, which unlike ``labels`` and ``annotations`` stays off its pods."""
    recorded: dict[str, Any] = field(default_factory=dict)
    """Fields of the record that do not follow from ``spec``."""

    def root_metadata(self, labels: dict[str, str], tensorboard: str | None) -> Manifest:
        metadata = super().root_metadata(labels, tensorboard)
        for key, given in (("labels", self.spec.labels), ("annotations", self.spec.annotations)):
            kept = {name: text for name, text in self.written.get(key, {}).items() if name not in given}
            metadata[key] = kept | metadata[key]
        return metadata

    def record(self, tensorboard: str | None = None) -> Record:
        return super().record(tensorboard).model_copy(update=self.recorded)
