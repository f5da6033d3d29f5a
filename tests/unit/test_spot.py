"""Pods that may run on spot nodes must not ask autoscalers to leave them alone."""

import pytest

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.renderer import Target, render
from airflow_mpi_provider.runner.parsing.parse import parse_job
from sandbox.layout import CHECKOUT
from tests.support.manifests import mpi_job, role

KARPENTER = "karpenter.sh/do-not-disrupt"
AUTOSCALER = "cluster-autoscaler.kubernetes.io/safe-to-evict"
PROTECTED = {KARPENTER: "true", AUTOSCALER: "false"}
CAPACITY_TYPE = "karpenter.sh/capacity-type"
GKE_SPOT = "cloud.google.com/gke-spot"
AKS_PRIORITY = "kubernetes.azure.com/scalesetpriority"
JOB = {"kind": "mpi", "image": "trainer", "command": ["train"], "workers": 2}

SPOT_LABELS = [
    (CAPACITY_TYPE, "spot"),
    ("eks.amazonaws.com/capacityType", "SPOT"),
    (GKE_SPOT, "true"),
    ("cloud.google.com/gke-preemptible", "true"),
    ("cloud.google.com/gke-provisioning", "preemptible"),
    ("cloud.google.com/compute-class", "autopilot-spot"),
    (AKS_PRIORITY, "spot"),
    ("oci.oraclecloud.com/oke-is-preemptible", "true"),
    ("node-role.kubernetes.io/spot-worker", ""),
    ("spotInstance", "true"),
    ("lifecycle", "Ec2Spot"),
    ("lifecycle", "EC2SPOT"),
    ("pool", "h100-spot"),
    ("pool", "spot-0"),
    ("pool", "gpu_preemptible_a"),
]
OTHER_LABELS = [
    (CAPACITY_TYPE, "on-demand"),
    (GKE_SPOT, "false"),
    (AKS_PRIORITY, "regular"),
    ("spot", "No"),
    ("spot", "OnDemand"),
    ("spot.io/pool", "gpu"),
    ("spotinst.io/node-lifecycle", "od"),
    ("no-spot", "true"),
    ("spot-disabled", "true"),
    ("pool", "non-spot"),
    ("pool", "NonPreemptible"),
    ("pool", "hotspot"),
    ("jvm", "HotSpot"),
    ("team", "spotify"),
]


def annotations_by_role(params):
    """The autoscalers' annotations on the pods that the native back end would make."""
    attempt = tracking.Attempt(job_id="0" * 32)
    plan = render(parse_job(None, params, CHECKOUT), attempt, Target("native", "ns"))
    found = {}
    for job in (each for each in plan.manifests if each["kind"] == "Job"):
        metadata = job["spec"]["template"]["metadata"]
        annotations = {key: value for key, value in metadata["annotations"].items() if key in PROTECTED}
        found[metadata["labels"][tracking.ROLE]] = annotations
    return found


def worker_annotations(**options):
    return annotations_by_role(JOB | {"worker": options})["worker"]


def required(*terms):
    node_terms = [{"matchExpressions": [expression]} for expression in terms]
    rule = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": node_terms}}
    return {"affinity": {"nodeAffinity": rule}}


def preferred(expression):
    preference = {"weight": 1, "preference": {"matchExpressions": [expression]}}
    return {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}}}


def placements(key, value):
    """Every way in which a pod can name a label or a taint."""
    expression = {"key": key, "operator": "In", "values": [value]}
    return [
        {"node_selector": {key: value}},
        {"tolerations": [{"key": key, "value": value, "effect": "NoSchedule"}]},
        required({"key": "zone", "operator": "Exists"}, expression),
        preferred(expression),
    ]


@pytest.mark.parametrize(("key", "value"), SPOT_LABELS)
def test_a_pod_for_spot_nodes_may_be_evicted(key, value):
    for placement in placements(key, value):
        assert worker_annotations(**placement) == {}, placement


@pytest.mark.parametrize(("key", "value"), OTHER_LABELS)
def test_a_pod_for_other_nodes_is_protected(key, value):
    for placement in placements(key, value):
        assert worker_annotations(**placement) == PROTECTED, placement


@pytest.mark.parametrize(
    ("key", "operator", "values", "expected"),
    [
        (CAPACITY_TYPE, "In", ["on-demand", "spot"], {}),
        (CAPACITY_TYPE, "NotIn", ["on-demand"], {}),
        ("eks.amazonaws.com/capacityType", "NotIn", ["ON_DEMAND"], {}),
        (AKS_PRIORITY, "NotIn", ["regular"], {}),
        (GKE_SPOT, "Exists", [], {}),
        (CAPACITY_TYPE, "NotIn", ["spot"], PROTECTED),
        (CAPACITY_TYPE, "NotIn", ["on-demand", "spot"], PROTECTED),
        (CAPACITY_TYPE, "Exists", [], PROTECTED),
        (GKE_SPOT, "DoesNotExist", [], PROTECTED),
        (GKE_SPOT, "NotIn", ["true"], PROTECTED),
        (GKE_SPOT, "NotIn", ["false"], PROTECTED),
        (AKS_PRIORITY, "DoesNotExist", [], PROTECTED),
        ("size", "NotIn", ["regular"], PROTECTED),
    ],
)
def test_the_operator_of_an_affinity_counts(key, operator, values, expected):
    expression = {"key": key, "operator": operator, "values": values}

    assert worker_annotations(**required(expression)) == expected
    assert worker_annotations(**preferred(expression)) == expected


@pytest.mark.parametrize(
    ("toleration", "expected"),
    [
        ({"key": GKE_SPOT, "operator": "Exists"}, {}),
        ({"key": AKS_PRIORITY, "operator": "Exists"}, {}),
        ({"key": "spot"}, {}),
        ({"operator": "Exists"}, PROTECTED),
        ({"key": "nvidia.com/gpu", "operator": "Exists"}, PROTECTED),
    ],
)
def test_a_toleration_without_a_value_counts_by_its_key(toleration, expected):
    assert worker_annotations(tolerations=[toleration]) == expected


def test_each_role_is_judged_by_its_own_placement():
    job = JOB | {"worker": {"node_selector": {CAPACITY_TYPE: "spot"}}}

    assert annotations_by_role(job) == {"launcher": PROTECTED, "worker": {}}


def test_the_users_annotation_stands_on_spot_nodes():
    own = {KARPENTER: "true"}

    assert worker_annotations(node_selector={CAPACITY_TYPE: "spot"}, annotations=own) == own


def test_a_manifest_that_runs_natively_is_judged_too():
    worker = role("ranks", 2, pod={"nodeSelector": {GKE_SPOT: "true"}})

    assert annotations_by_role({"manifest": mpi_job(worker=worker)}) == {"launcher": PROTECTED, "worker": {}}


@pytest.mark.parametrize(
    "node_affinity",
    [
        "spot",
        {"requiredDuringSchedulingIgnoredDuringExecution": [{"matchExpressions": []}]},
        {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": {"matchExpressions": []}}},
        {"preferredDuringSchedulingIgnoredDuringExecution": [{"preference": {"matchExpressions": ["a"]}}]},
    ],
)
def test_a_node_affinity_of_the_wrong_shape_is_refused_with_its_path(node_affinity):
    affinity = {"affinity": {"nodeAffinity": node_affinity}}
    for pod in (affinity, {"template": {"spec": affinity}}):
        with pytest.raises(InvalidJobError, match=r"affinity\.nodeAffinity.*must be a"):
            parse_job("mpi", {"image": "a", "command": "b", "pod": pod}, CHECKOUT)
