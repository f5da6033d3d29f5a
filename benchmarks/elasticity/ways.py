"""The jobs that are compared. Each has one pod on each node, so a lost pod fits nowhere else."""

from dataclasses import dataclass
from pathlib import Path

from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.client.resources import Json
from benchmarks.healing import peers
from benchmarks.healing.placement import HOSTNAME
from benchmarks.healing.shared_folder import COMMAND, MOUNT
from benchmarks.plain_jobs import TORCH_IMAGE
from sandbox.node import TAINT

WORKERS = 3
MIN_WORKERS = 2

_MISSED_KEEP_ALIVES = 5
"""The rendezvous drops a lost worker before any collective times out, so a lower number would gain nothing.

With 2 it also drops workers that are alive. They go on training, and never notice a pod that wants to join.
"""
_STORE_TIMEOUT = 10
"""Ends the torchrun on the lost node, which could otherwise join on its return just before it is killed."""
_TOLERATION_SECONDS = 10
"""A node that returns takes pods some seconds before it loses its taint. With 0, they are evicted at once."""


@dataclass(frozen=True)
class Ours:
    def __str__(self) -> str:
        return "ours"

    def job(self, namespace: str, folder: Path) -> Json:
        return {
            "kind": "pytorch",
            "image": TORCH_IMAGE,
            "workers": WORKERS,
            "min_workers": MIN_WORKERS,
            "command": COMMAND,
            "namespace": namespace,
            "mounts": {MOUNT: {"host_path": str(folder)}},
            "worker": _one_pod_on_each_node(),
        }


@dataclass(frozen=True)
class Peer:
    timeout: int
    """The seconds after which a collective fails. A program must set it above its longest pause."""

    def __str__(self) -> str:
        return f"an elastic PyTorchJob whose collectives time out after {self.timeout} s"

    def manifest(self, folder: Path) -> Json:
        elastic = peers.Elastic(
            min_workers=MIN_WORKERS,
            workers=WORKERS,
            timeout=self.timeout,
            missed_keep_alives=_MISSED_KEEP_ALIVES,
            store_timeout=_STORE_TIMEOUT,
            toleration_seconds=_TOLERATION_SECONDS,
        )
        return peers.pytorch_job(folder, _one_pod_on_each_node(), elastic)


Way = Ours | Peer

PEERS = (Peer(timeout=15), Peer(timeout=5))
"""The first bears as long a silence as our agent does. The second suits only a program with short pauses."""


def _one_pod_on_each_node() -> Json:
    pods_of_the_job = {"matchExpressions": [{"key": tracking.ROLE, "operator": "Exists"}]}
    apart = {"labelSelector": pods_of_the_job, "topologyKey": HOSTNAME}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    return {"tolerations": [dict(TAINT)], "affinity": affinity}
