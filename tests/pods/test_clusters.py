"""Clusters that are less kind than a plain sandbox: their runtimes, their policies and their kubelets."""

import pytest

from airflow_mpi_provider import exceptions
from benchmarks.launches import launch
from tests.pods.test_healing import WAIT, faulty
from tests.support.jobs import IMAGE
from tests.support.matrix import usually

CRI_O = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FSETID",
    "FOWNER",
    "SETGID",
    "SETUID",
    "SETPCAP",
    "NET_BIND_SERVICE",
    "KILL",
]


@pytest.mark.parametrize(
    ("context", "remedy"),
    [
        ({"capabilities": {"drop": ["ALL"], "add": CRI_O}}, "Add SYS_CHROOT"),
        pytest.param({"runAsUser": 65534}, "Run as a user with a shell", marks=pytest.mark.matrix),
    ],
    ids=["CRI-O", "nologin"],
)
def test_where_sshd_cannot_run_the_agent_does_and_ssh_fails_with_the_remedy(run_job, context, remedy):
    job = {"command": "true", "pod": {"container_security_context": context}}

    assert run_job(job).code == 0
    assert remedy in run_job(job | {"transport": "ssh"}).log


POLICIES = {
    "quota": ("ResourceQuota", {"hard": {"limits.memory": "1Ti"}}, "must specify limits.memory"),
    "limit range": (
        "LimitRange",
        {"limits": [{"type": "Container", "max": {"cpu": "20m"}}]},
        "maximum cpu usage",
    ),
}


@pytest.mark.parametrize("policy", usually(["quota"], POLICIES))
def test_a_pod_that_will_never_be_admitted_fails_the_job_at_once(runner, kube, policy):
    kind, spec, words = POLICIES[policy]
    kube.add(kind, "policy", spec=spec)
    kube.wait_for(lambda: kind == "LimitRange" or kube.get("resourcequotas", "policy")["status"].get("used"))

    error = runner.run(resources_per_worker={"cpu": "30m"}).result().error()

    assert isinstance(error, exceptions.InvalidJobError) and words in str(error)
    kube.wait_for_no_pods()


@pytest.mark.matrix
def test_a_limit_ranges_defaults_are_left_to_apply(runner, kube):
    limits = {
        "type": "Container",
        "min": {"cpu": "20m"},
        "default": {"cpu": "1"},
        "defaultRequest": {"cpu": "20m"},
    }
    kube.add("LimitRange", "policy", spec={"limits": [limits]})

    assert runner.run().result().error() is None


@pytest.mark.matrix
@pytest.mark.parametrize("transport", ["agent", "ssh"])
def test_a_pod_that_its_kubelet_ends_is_disrupted(runner, kube, nodes, backend, transport):
    """A kubelet makes room for a critical pod itself, and marks its victim only once that has ended."""
    job = faulty(WAIT, transport=transport, backend=backend, workers=1, slots_per_worker=2)
    running = runner.run(**job, worker=nodes.anywhere, resources_per_worker={"cpu": "100m"})
    running.wait_for("run 0 began")
    node = kube.pods("worker")[0]["spec"]["nodeName"]
    everything = {"requests": {"cpu": kube.get("nodes", node)["status"]["allocatable"]["cpu"]}}
    main = {"name": "main", "image": IMAGE, "command": ["true"], "resources": everything}
    critical = {"nodeName": node, "priorityClassName": "system-node-critical", "restartPolicy": "Never"}

    kube.add("Pod", "critical", spec=critical | {"containers": [main]})

    outcome = running.result()
    assert (outcome.state, outcome.restarts) == ("Succeeded", 1)


@pytest.mark.parametrize(
    ("implementation", "transport"),
    [
        ("MPICH", "ssh"),
        pytest.param("MPICH", "agent", marks=pytest.mark.matrix),
        pytest.param("OpenMPI", "ssh", marks=pytest.mark.matrix),
        pytest.param("OpenMPI", "agent", marks=pytest.mark.matrix),
    ],
)
async def test_workers_that_come_late_on_other_nodes_are_found(nodes, namespace, implementation, transport):
    assert await launch(namespace, implementation, transport)
