"""The plain jobs, each set up to recover as soon as its documented settings allow."""

from dataclasses import dataclass
from pathlib import Path

from airflow_mpi_provider.kubernetes.client.resources import Json
from benchmarks import plain_jobs
from benchmarks.healing import placement
from benchmarks.healing.cases import DEAD_NODE, HANG, STALL_SECONDS, Case
from benchmarks.healing.shared_folder import COMMAND, MARKS, MOUNT
from benchmarks.plain_jobs import MPI_IMAGE, MPI_JOBS, PYTORCH_JOBS, TORCH_IMAGE

RESOURCES = {"mpi": MPI_JOBS, "pytorch": PYTORCH_JOBS}
NAMES = {"mpi": "a plain MPIJob", "pytorch": "a plain PyTorchJob"}

_MAX_RESTARTS = 100
_MOUNTS = [{"name": "shared", "mountPath": MOUNT}]
_DEAD_NODE_TAINT = {"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute"}
_SSH = "-o StrictHostKeyChecking=no -o ConnectTimeout=1 -o ConnectionAttempts=2 -o ServerAliveInterval=5"
_LAUNCHED = "/tmp/launched"
_WAIT_FOR_WORKERS = f"""
workers_answer() {{
    # A lookup goes to one of several DNS caches, so each name is tried several times.
    for host in $(cut -d ' ' -f 1 /etc/mpi/hostfile); do
        timeout 1 bash -c "for try in 1 2 3 4 5 6; do : < /dev/tcp/$host/22 || exit; done" || return
    done
}}
until workers_answer; do sleep 0.5; done
touch {_LAUNCHED}
exec "$@"
"""
"""The entrypoint of mpi-operator's own images waits likewise. Each failed start would double the back-off."""
_RENDEZVOUS = {"keep_alive_interval": "1", "last_call_timeout": "1"}
_TORCH_VARIABLES = {
    # In a shared store, restarted ranks can read their predecessors' addresses.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}


@dataclass(frozen=True)
class Elastic:
    """The settings of a PyTorchJob that differ between benchmarks."""

    min_workers: int
    workers: int
    timeout: int
    """The seconds after which a collective fails."""
    missed_keep_alives: int = 2
    """After this many, the rendezvous drops a worker."""
    store_timeout: int = 60
    """The seconds after which torchrun gives up on the rendezvous's store."""
    toleration_seconds: int = 0
    """How long a pod stays on a node that is marked as unreachable."""


def manifest(case: Case, folder: Path) -> Json:
    if case.kind == "mpi":
        return _mpi_job(case, folder)
    elastic = Elastic(min_workers=2, workers=2, timeout=STALL_SECONDS)
    return pytorch_job(folder, placement.of_workers(case), elastic)


def _pod(folder: Path) -> Json:
    # Both controllers reuse a pod's name, so they replace a pod only when it is gone. With any grace period,
    # a pod on a dead node waits for its kubelet for ever. The program needs none, since it saves each step.
    return {
        "terminationGracePeriodSeconds": 0,
        "volumes": [{"name": "shared", "hostPath": {"path": str(folder)}}],
    }


def _worker_pod(folder: Path, place: Json, toleration_seconds: int = 0) -> Json:
    leave_dead_node = _DEAD_NODE_TAINT | {"tolerationSeconds": toleration_seconds}
    tolerations = [*place["tolerations"], leave_dead_node]
    return _pod(folder) | place | {"tolerations": tolerations}


def _mpi_job(case: Case, folder: Path) -> Json:
    container: Json = {"name": "main", "image": MPI_IMAGE, "volumeMounts": _MOUNTS}
    mpirun = plain_jobs.mpirun(COMMAND, _SSH)
    launcher = container | {"command": ["sh", "-c", _WAIT_FOR_WORKERS, "entrypoint", *mpirun]}
    if case.fault in (HANG, DEAD_NODE):
        # After the other faults mpirun ends by itself, and a probe each second would only take CPU.
        launcher["livenessProbe"] = _checkpoint_probe()
    worker = container | {"command": plain_jobs.SSHD}
    roles = {
        "Launcher": plain_jobs.role("launcher", 1, launcher, _pod(folder)) | {"restartPolicy": "OnFailure"},
        "Worker": plain_jobs.role("worker", 2, worker, _worker_pod(folder, placement.of_workers(case))),
    }
    spec = {
        "mpiReplicaSpecs": roles,
        "launcherCreationPolicy": "WaitForWorkersReady",
        "runPolicy": {"backoffLimit": _MAX_RESTARTS},
    }
    return plain_jobs.job(MPI_JOBS, "MPIJob", spec)


def _checkpoint_probe() -> Json:
    """Has the kubelet restart a launcher whose checkpoint is old.

    MPI has no timeout for a collective, and mpirun does not end when its workers' node has fallen silent.
    """
    recent_files = f'find {MARKS} {_LAUNCHED} -newermt "{STALL_SECONDS} seconds ago"'
    is_alive = f'[ ! -e {_LAUNCHED} ] || [ -n "$({recent_files})" ]'
    return {
        "exec": {"command": ["sh", "-c", is_alive]},
        "periodSeconds": 1,
        "timeoutSeconds": 5,
        "failureThreshold": 1,
    }


def pytorch_job(folder: Path, place: Json, elastic: Elastic) -> Json:
    """As in training-operator's elastic examples there are only workers, and the first holds the store.

    :param place: the pods' tolerations and affinity
    """
    variables = _TORCH_VARIABLES | {"TIMEOUT": str(elastic.timeout)}
    rendezvous = _RENDEZVOUS | {
        "keep_alive_max_attempt": str(elastic.missed_keep_alives),
        "read_timeout": str(elastic.store_timeout),
    }
    container = {
        "name": "pytorch",
        "image": TORCH_IMAGE,
        "command": ["torchrun", "--no-python", *COMMAND],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "volumeMounts": _MOUNTS,
    }
    pod = _worker_pod(folder, place, elastic.toleration_seconds)
    role = plain_jobs.role("worker", elastic.workers, container, pod)
    spec = {
        "pytorchReplicaSpecs": {"Worker": role | {"restartPolicy": "OnFailure"}},
        "nprocPerNode": "1",
        "elasticPolicy": {
            "rdzvBackend": "c10d",
            "minReplicas": elastic.min_workers,
            "maxReplicas": elastic.workers,
            "maxRestarts": _MAX_RESTARTS,
            "rdzvConf": [{"key": key, "value": value} for key, value in rendezvous.items()],
        },
    }
    return plain_jobs.job(PYTORCH_JOBS, "PyTorchJob", spec)
