"""A small pod on a node that has failed a job, whose anti-affinity keeps all of the job's pods off that node.

A Job's template cannot be changed, so a node affinity would not reach the pods that the Job makes later.
Karpenter also adds no node for a pod that requires ``matchFields`` or a host name, while it does follow
anti-affinity.
"""

import hashlib
from collections.abc import Mapping
from copy import deepcopy

from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.render import wrapper
from airflow_mpi_provider.kubernetes.render.context import without_kueue_labels
from airflow_mpi_provider.kubernetes.render.plan import Manifest

_UNOWNED_SECONDS = 600
"""A blocker is made before the root object. It removes itself if it has no owner after this time."""
_AS_IN_THE_JOB = ("securityContext", "serviceAccountName", "imagePullSecrets", "priorityClassName")
_LEAST = {"cpu": "10m", "memory": "16Mi"}
_IDLE = "PATH=/usr/bin:/bin:$PATH; exec sleep 2147483647"


def blocker(
    root: Manifest, template: Manifest, node: str, selector: str, minimum: Mapping[str, str] | None
) -> Manifest:
    """The Job of that pod. It has no role and no label of an attempt, so it is neither watched nor judged.

    :param root: the metadata of the job's root object.
    :param template: one of the job's. The cluster's policies allow its image and its security context.
    :param selector: the label that has the root's name on each of the job's pods.
    :param minimum: the least resources that the namespace's LimitRanges allow. None if it has none.
    """
    users = {name: text for name, text in root["labels"].items() if not name.startswith(tracking.PREFIX)}
    labels = without_kueue_labels(users) | {
        tracking.JOB_ID: root["labels"][tracking.JOB_ID],
        tracking.BLOCKS: root["name"],
    }
    term = {
        "labelSelector": {"matchLabels": {selector: root["name"]}},
        "topologyKey": "kubernetes.io/hostname",
    }
    pod = {name: deepcopy(template["spec"][name]) for name in _AS_IN_THE_JOB if name in template["spec"]}
    pod |= {
        "nodeName": node,
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}},
        "tolerations": [{"operator": "Exists"}],
        "restartPolicy": "Never",
        # Its deletion then waits for no kubelet.
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
        "containers": [_container(template["spec"]["containers"][0], minimum)],
    }
    pod_metadata = {
        "labels": labels | {"sidecar.istio.io/inject": "false"},
        "annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"},
    }
    name = f"{tracking.stem(root['name'])}-blocker-{hashlib.sha256(node.encode()).hexdigest()[:8]}"
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "namespace": root["namespace"], "labels": labels},
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": _UNOWNED_SECONDS,
            "ttlSecondsAfterFinished": 0,
            "template": {"metadata": pod_metadata, "spec": pod},
        },
    }


def _container(main: Manifest, minimum: Mapping[str, str] | None) -> Manifest:
    # With amounts of 0 it fits on a full node, and satisfies a quota that wants them stated.
    amounts = dict.fromkeys(_LEAST, "0")
    if minimum is not None:
        amounts = {name: minimum.get(name, least) for name, least in _LEAST.items()}
    return {
        "name": "blocker",
        "command": [wrapper.SHELL, "-c", _IDLE],
        # NVIDIA's runtime would fail to start it beside a lost GPU.
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        "resources": {"requests": amounts, "limits": amounts},
        **{
            name: deepcopy(main[name])
            for name in ("image", "imagePullPolicy", "securityContext")
            if name in main
        },
    }
