"""Finding out which of Kubeflow's controllers really run: a definition alone proves nothing."""

import time

from airflow_mpi_provider.frameworks import FRAMEWORKS
from tests.support.crds import KUBEFLOW_GROUP, RESOURCES

_PATIENCE = 45


def probe(kube):
    """Submit a job of each served kind, and return kind → version for those that were given a status."""
    served = {name: version for name, kind in RESOURCES.items() if (version := kube.serves(kind.plural))}
    for name, version in served.items():
        manifest = {"apiVersion": f"{KUBEFLOW_GROUP}/{version}", "kind": RESOURCES[name].kind}
        kube.create(manifest | {"metadata": {"name": f"probe-{name}"}, "spec": _spec(name)})
    deadline = time.monotonic() + _PATIENCE
    while True:
        answered = {
            name: version
            for name, version in served.items()
            if kube.get(RESOURCES[name].plural, f"probe-{name}").get("status")
        }
        if answered == served or time.monotonic() > deadline:
            return answered
        time.sleep(0.25)


def _spec(kind_name):
    container = {
        "name": FRAMEWORKS[kind_name].container,
        "image": "airflow-mpi-demo:dev",
        "command": ["true"],
    }
    # No node matches, so the probe's pods cost nothing.
    role = {"template": {"spec": {"containers": [container], "nodeSelector": {"probe": "nowhere"}}}}
    one = role | {"replicas": 1}
    return {
        "mpi": {"mpiReplicaSpecs": {"Launcher": one, "Worker": one}},
        "mxnet": {"jobMode": "MXTrain", "mxReplicaSpecs": {"Worker": one}},
        "chainer": {"master": role},
        "pytorch": {"pytorchReplicaSpecs": {"Master": one}},
    }[kind_name]
