"""Finding a local job that another process runs."""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from airflow_mpi_provider.local import kubelet
from airflow_mpi_provider.local.job_folder import existing_folders
from airflow_mpi_provider.local.kubelet import PodCommand
from airflow_mpi_provider.local.pod_folder import PodFolder


class LocalLead(NamedTuple):
    pod: str
    folder: PodFolder


def find_lead(name: str) -> LocalLead | None:
    """The lead of this user's local job of that name. Root finds every user's."""
    for folder in existing_folders():
        # A job may be starting or ending, or belong to someone else.
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError):
            if os.geteuid() not in (0, folder.stat().st_uid):
                continue
            lead = PodCommand(*json.loads((folder / kubelet.PODS_FILE).read_text())[0])
            pod_folder = PodFolder(Path(lead.log).parent)
            if json.loads(pod_folder.agent_settings.read_text())["name"] == name:
                return LocalLead(lead.name, pod_folder)
    return None
