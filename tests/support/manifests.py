"""Small Kubeflow manifests of our own, and upstream's examples where the checkout has them beside it."""

from copy import deepcopy

from tests.support.crds import UPSTREAM

IMAGE = "airflow-mpi-demo:dev"
EXAMPLES = sorted((UPSTREAM / "examples").glob("*/*.yaml"))
FAULTS = UPSTREAM.parent / "faults" / "manifests"
RUNNABLE = [path for path in EXAMPLES if "trainjob" not in path.parent.name and "tune" not in path.name]


def role(name="box", replicas=None, pod=None, **container):
    """A replica spec. ``pod`` holds further fields of the pod."""
    template = {"spec": {"containers": [{"name": name, "image": IMAGE} | container]} | (pod or {})}
    return {"template": template} | ({} if replicas is None else {"replicas": replicas})


def _job(kind, version, spec):
    return {"apiVersion": f"kubeflow.org/{version}", "kind": kind, "metadata": {"name": "old"}, "spec": spec}


def mpi_job(version="v2beta1", launcher=None, worker=None, **fields):
    roles = {
        "Launcher": launcher or role("starter", 1, command=["mpirun"], args=["hostname"]),
        "Worker": worker or role("ranks", 2),
    }
    return _job("MPIJob", version, {"mpiReplicaSpecs": roles} | fields)


def chainer_job(master=None, **sets):
    master = master or role("chainer", command=["mpiexec", "hostname"])
    return _job("ChainerJob", "v1alpha1", {"master": master} | ({"workerSets": sets} if sets else {}))


def mx_job(version="v1", roles=None, **fields):
    usual = {name: role("mxnet", 1, command=["train"]) for name in ("Scheduler", "Server", "Worker")}
    return _job("MXJob", version, {"jobMode": "MXTrain", "mxReplicaSpecs": roles or usual} | fields)


def pytorch_job(command, roles, image=IMAGE, container=None, pod=None, **fields):
    """``roles`` has each one's replicas. ``container`` and ``pod`` hold further fields for all of them."""
    own = {"command": command, "image": image} | (container or {})
    specs = {name: role("pytorch", count, pod, **own) for name, count in roles.items()}
    return _job("PyTorchJob", "v1", deepcopy({"pytorchReplicaSpecs": specs} | fields))


def field(name, path):
    """A variable from the downward API."""
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def config_map(name="settings", **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


def service(selector, **fields):
    spec = {"selector": selector, "ports": [{"port": 80}]} | fields
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "metrics"}, "spec": spec}
