"""The plain jobs, each set up to recover as soon as its documented settings allow."""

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
_LEAVE_DEAD_NODE = {
    "key": "node.kubernetes.io/unreachable",
    "operator": "Exists",
    "effect": "NoExecute",
    "tolerationSeconds": 0,
}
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
_RENDEZVOUS = {"keep_alive_interval": "1", "keep_alive_max_attempt": "2", "last_call_timeout": "1"}
_TORCH_VARIABLES = {
    "TIMEOUT": str(STALL_SECONDS),
    # In a shared store, restarted ranks can read their predecessors' addresses.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}


def manifest(case: Case, folder: Path) -> Json:
    return _mpi_job(case, folder) if case.kind == "mpi" else _pytorch_job(case, folder)


def _pod(folder: Path) -> Json:
    # Both controllers reuse a pod's name, so they replace a pod only when it is gone. With any grace period,
    # a pod on a dead node waits for its kubelet for ever. The program needs none, since it saves each step.
    return {
        "terminationGracePeriodSeconds": 0,
        "volumes": [{"name": "shared", "hostPath": {"path": str(folder)}}],
    }


def _worker_pod(case: Case, folder: Path) -> Json:
    pod = _pod(folder) | placement.of_workers(case)
    pod["tolerations"].append(_LEAVE_DEAD_NODE)
    return pod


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
        "Worker": plain_jobs.role("worker", 2, worker, _worker_pod(case, folder)),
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


def _pytorch_job(case: Case, folder: Path) -> Json:
    """As in training-operator's elastic examples there are only workers, and the first holds the store."""
    container = {
        "name": "pytorch",
        "image": TORCH_IMAGE,
        "command": ["torchrun", "--no-python", *COMMAND],
        "env": [{"name": name, "value": value} for name, value in _TORCH_VARIABLES.items()],
        "volumeMounts": _MOUNTS,
    }
    workers = plain_jobs.role("worker", 2, container, _worker_pod(case, folder))
    spec = {
        "pytorchReplicaSpecs": {"Worker": workers | {"restartPolicy": "OnFailure"}},
        "nprocPerNode": "1",
        "elasticPolicy": {
            "rdzvBackend": "c10d",
            "minReplicas": 2,
            "maxReplicas": 2,
            "maxRestarts": _MAX_RESTARTS,
            "rdzvConf": [{"key": key, "value": value} for key, value in _RENDEZVOUS.items()],
        },
    }
    return plain_jobs.job(PYTORCH_JOBS, "PyTorchJob", spec)
