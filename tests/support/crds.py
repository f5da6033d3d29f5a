"""Kubeflow's custom resource definitions: upstream's where the checkout has them beside it, else our own."""

import yaml

from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.kubernetes.controllers import custom_controllers
from sandbox.layout import CHECKOUT
from tests.support.kube import wait_for

UPSTREAM = CHECKOUT.parent / "shared" / "upstream"

KUBEFLOW_GROUP = "kubeflow.org"
RESOURCES = {name: each for name in FRAMEWORKS if (each := next(custom_controllers(name), None))}
"""For each framework, a controller that has the kind and plural of its custom resource."""


def definition(kind_name, version):
    kind = RESOURCES[kind_name]
    upstream = UPSTREAM / "crds" / f"{kind.kind.lower()}-{version}.yaml"
    # Upstream's ChainerJob definition is of a version that Kubernetes has dropped.
    if kind_name != "chainer" and upstream.exists():
        return yaml.load(upstream.read_bytes(), yaml.CSafeLoader)
    return open_definition(kind, version)


def open_definition(kind, version=None):
    """For a controller's resource, with any fields."""
    group, version = kind.api_version.partition("/")[0], version or kind.version
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    served = {
        "name": version,
        "served": True,
        "storage": True,
        "schema": {
            "openAPIV3Schema": {"type": "object", "properties": {"spec": anything, "status": anything}}
        },
        "subresources": {} if kind.framework == "chainer" else {"status": {}},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind.kind, "plural": kind.plural},
            "versions": [served],
        },
    }


def install(kube, versions):
    """Define each kind in the given version, and wait until all are served."""
    for kind_name, version in versions.items():
        kube.create(definition(kind_name, version))
    wait_for(
        lambda: all(kube.serves(RESOURCES[name].plural) for name in versions), "the definitions to be served"
    )
