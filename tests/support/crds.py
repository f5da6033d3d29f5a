"""Kubeflow's custom resource definitions: upstream's where the checkout has them beside it, else our own."""

import yaml

from airflow_mpi_provider.spec.kinds import KINDS, KUBEFLOW_GROUP
from sandbox.layout import CHECKOUT
from tests.support.kube import wait_for

UPSTREAM = CHECKOUT.parent / "shared" / "upstream"


def definition(kind_name, version):
    kind = KINDS[kind_name]
    upstream = UPSTREAM / "crds" / f"{kind.api_kind.lower()}-{version}.yaml"
    # Upstream's ChainerJob definition is of a version that Kubernetes has dropped.
    if kind_name != "chainer" and upstream.exists():
        return yaml.load(upstream.read_bytes(), yaml.CSafeLoader)
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    served = {
        "name": version,
        "served": True,
        "storage": True,
        "schema": {
            "openAPIV3Schema": {"type": "object", "properties": {"spec": anything, "status": anything}}
        },
        "subresources": {} if kind_name == "chainer" else {"status": {}},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{KUBEFLOW_GROUP}"},
        "spec": {
            "group": KUBEFLOW_GROUP,
            "scope": "Namespaced",
            "names": {"kind": kind.api_kind, "plural": kind.plural},
            "versions": [served],
        },
    }


def install(kube, versions):
    """Define each kind in the given version, and wait until all are served."""
    for kind_name, version in versions.items():
        kube.create(definition(kind_name, version))
    wait_for(
        lambda: all(kube.serves(KINDS[name].plural) for name in versions), "the definitions to be served"
    )
