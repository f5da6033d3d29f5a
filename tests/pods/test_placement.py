"""The options that say where, and as whom, pods run."""

from sandbox.layout import NODE_NAME
from tests.support.kube import wait_for


def on_node(name):
    expression = {"key": "kubernetes.io/hostname", "operator": "In", "values": [name]}
    required = {"nodeSelectorTerms": [{"matchExpressions": [expression]}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}


def test_a_job_runs_with_its_placement_priority_account_and_pull_secret(runner, kube, backend):
    kube.add("ServiceAccount", "trainer")
    kube.add("Secret", "pull", type="kubernetes.io/dockerconfigjson", stringData={".dockerconfigjson": "{}"})
    kube.add("PriorityClass", kube.namespace, value=7, preemptionPolicy="Never")
    pod = {
        "affinity": on_node(NODE_NAME),
        "tolerations": ["gpu=yes:NoSchedule", {"key": "spot", "operator": "Exists"}],
        "priority_class_name": kube.namespace,
        "service_account_name": "trainer",
        "image_pull_secrets": ["pull"],
    }
    job = {"pod": pod, "launcher": {"node_name": NODE_NAME}, "clean_pod_policy": "None", "backend": backend}
    try:
        outcome = runner.run(
            command="test -s /var/run/secrets/kubernetes.io/serviceaccount/token", **job
        ).result()
    finally:
        kube.delete("priorityclasses", kube.namespace)

    assert outcome.state == "Succeeded"
    launcher, worker = (kube.pods(role)[0]["spec"] for role in ("launcher", "worker"))
    for spec in (launcher, worker):
        assert (spec["nodeName"], spec["priority"], spec["serviceAccountName"]) == (NODE_NAME, 7, "trainer")
        assert spec["imagePullSecrets"] == [{"name": "pull"}]
        assert spec["tolerations"][:2] == [
            {"key": "gpu", "operator": "Equal", "value": "yes", "effect": "NoSchedule"},
            {"key": "spot", "operator": "Exists"},
        ]


def test_a_selector_or_an_affinity_that_no_node_matches_keeps_its_pod_waiting(runner, kube):
    ref = runner.start(
        launcher={"node_selector": {"pool": "none"}}, worker={"affinity": on_node("elsewhere")}
    )
    runner.supervise(ref).wait_for("didn't match Pod's node affinity/selector")
    wait_for(lambda: sum("Unschedulable" in str(pod["status"]) for pod in kube.pods()) == 2)
    assert [pod["spec"].get("nodeName") for pod in kube.pods()] == [None, None]
