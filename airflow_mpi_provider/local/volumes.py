"""The folders on this machine that stand in for a job's volumes. They are never deleted."""

import os
from pathlib import Path

from airflow_mpi_provider.job.spec.checkpoints import OWN_PATH, PREVIOUS_PATH
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.pod_options import Mount
from airflow_mpi_provider.job.stored.tracking import Attempt, Folder


def volume_folders(spec: JobSpec, attempt: Attempt) -> dict[str, Path]:
    """The folder for each path at which pods would have a volume."""
    found = {}
    for group in spec.groups():
        for path, mount in group.mounts.items():
            if is_honoured(mount):
                found[path] = _folder(mount, attempt)
    if checkpoints := spec.checkpoints_folder(attempt):
        found[OWN_PATH] = _folder(checkpoints, attempt)
    if attempt.previous:
        found[PREVIOUS_PATH] = _folder(attempt.previous, attempt)
    return found


def is_honoured(mount: Mount) -> bool:
    """A host path that this machine lacks is meant for the cluster's nodes."""
    return bool(mount.pvc or (mount.host_path and Path(mount.host_path).exists()))


def _folder(source: Mount | Folder, attempt: Attempt) -> Path:
    if source.pvc is None:
        return Path(source.host_path or "", source.sub_path or "")
    return Path(attempt.local_volumes or _in_cache_folder(), source.pvc, source.sub_path or "")


def _in_cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "airflow-mpi", "volumes").absolute()
