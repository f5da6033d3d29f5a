"""Nodes that die together or in turn, and nodes that cannot run a pod."""

import time
from itertools import product

import pytest

from airflow_mpi_provider.job.stored import tracking
from tests.support.jobs import IMAGE
from tests.support.kube import wait_for
from tests.support.placement import RUNS_UNTIL_RESTARTED, preferring
from tests.support.runs import Runner

HEALTHY = "sandbox"
SLOW_SUCCESSOR = '[ "$AIRFLOW_MPI_INDEX" = 0 ] || sleep 10'
SLOW_INIT = {"spec": {"initContainers": [{"name": "slow", "image": IMAGE, "command": ["sleep", "900"]}]}}


def three_pods(lead, first, second):
    """A Chainer job, since each of its pods can have a template of its own."""
    sets = {"a": preferring(first), "b": preferring(second)}
    return {"kind": "chainer", "master": preferring(lead), "worker_sets": sets}


@pytest.fixture
def run_all(route):
    """Starts jobs by name, each with an id of its own, and waits until all of their programs run."""
    calls = {}

    def start(jobs):
        for name, job in jobs.items():
            calls[name] = Runner(route).run(command=RUNS_UNTIL_RESTARTED, name=name, **job)
        for call in calls.values():
            call.wait_for("run 0 began")
        return calls

    yield start
    for name, call in calls.items():
        call.interrupt()
        print(f"--- {name}\n{call.log[-3000:]}")


def assert_restarted(calls, dead_nodes):
    for name, call in calls.items():
        outcome = call.result()
        assert (name, outcome.state) == (name, "Succeeded")
        assert outcome.restarts >= 1
        assert outcome.goodput < 0.9
        assert set(outcome.avoid_nodes) <= set(dead_nodes)


@pytest.mark.matrix
def test_a_job_restarts_when_nothing_is_left_to_tell_of_its_lead(run_all, kube, nodes):
    first, second = nodes.names
    calls = run_all(
        {
            "together": three_pods(first, second, HEALTHY),
            "evicted": three_pods(first, HEALTHY, HEALTHY) | {"setup": SLOW_SUCCESSOR},
            "alone": {"pod": preferring(first, "all"), "launcher": preferring(first, "all")},
        }
    )
    kube.evict(next(name for name in kube.names("pods", f"{tracking.ROLE}=worker") if "evicted" in name))
    time.sleep(4)  # The second fault comes this much later.

    nodes.cut(first)
    nodes.cut(second)

    assert_restarted(calls, nodes.names)


@pytest.mark.matrix
def test_a_job_restarts_when_its_lead_is_evicted_from_a_node_that_has_just_died(run_all, kube, nodes):
    node = nodes.names[0]
    calls = run_all({"alone": {"pod": preferring(node, "all"), "launcher": preferring(node, "all")}})
    (lead,) = kube.pods("launcher")

    nodes.cut(node)
    kube.evict(lead["metadata"]["name"])

    outcome = calls["alone"].result()
    assert (outcome.state, outcome.restarts, outcome.avoid_nodes) == ("Succeeded", 1, (node,))


@pytest.mark.matrix
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seconds_apart", [0, 4])
@pytest.mark.parametrize("lead", range(3), ids=["healthy lead", "lead first", "lead second"])
def test_every_subset_of_three_pods_is_survived(run_all, kube, nodes, lead, seconds_apart):
    places = (HEALTHY, *nodes.names)
    subsets = [(lead, a, b) for a, b in product(range(3), repeat=2) if a <= b and (lead or b)]
    jobs = {"at-{}-{}-{}".format(*subset): [places[each] for each in subset] for subset in subsets}
    calls = run_all({name: three_pods(*wanted) for name, wanted in jobs.items()})
    for name, wanted in jobs.items():
        own = (pod for pod in kube.pods() if pod["metadata"]["name"].startswith(name))
        assert [pod["spec"]["nodeName"] for pod in own] == wanted

    nodes.cut(nodes.names[0])
    time.sleep(seconds_apart)
    nodes.cut(nodes.names[1])

    assert_restarted(calls, nodes.names)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("role", "transport", "watched"), list(product(("worker", "launcher"), ("agent", "ssh"), (True, False)))
)
@pytest.mark.parametrize("waits_for", ["init", "volume"])
def test_a_pod_that_is_deleted_before_it_starts_is_a_disruption(
    runner, kube, role, transport, watched, waits_for
):
    absent = {"volumes": [{"name": "absent", "secret": {"secretName": "absent"}}]}
    absent["volume_mounts"] = [{"name": "absent", "mountPath": "/absent"}]
    options = {"template": SLOW_INIT} if waits_for == "init" else absent
    options |= {"termination_grace_period": 1}
    # With a restart left, a worker would be replaced by one that does not start either.
    restarts = 0 if role == "worker" else 1
    ref = runner.start(workers=2, transport=transport, max_restarts=restarts, **{role: options})
    watching = runner.supervise(ref) if watched else None

    def waiting():
        statuses = {pod["metadata"]["name"]: pod["status"] for pod in kube.pods(role)}
        if waits_for == "volume":
            return [name for name, status in statuses.items() if "startTime" in status]
        inits = {name: status.get("initContainerStatuses", [{}])[-1] for name, status in statuses.items()}
        return [name for name, init in inits.items() if "running" in init.get("state", ())]

    name = wait_for(waiting)[0]
    kube.delete("pods", name)
    wait_for(lambda: not kube.get("pods", name), "the pod to go")

    outcome = (watching or runner.supervise(ref)).result()
    assert (outcome.state, outcome.will_restart) == ("Disrupted", bool(restarts))
    assert "deleted" in outcome.report.headline


@pytest.mark.parametrize("image", [IMAGE, pytest.param("airflow-mpi-nopython:dev", marks=pytest.mark.matrix)])
def test_a_worker_that_is_deleted_before_it_starts_is_replaced_without_a_restart(runner, kube, gate, image):
    running = runner.run(image=image, worker={"template": gate.template, "termination_grace_period": 1})
    (worker,) = wait_for(lambda: [pod for pod in kube.pods("worker") if "startTime" in pod["status"]])

    kube.delete("pods", worker["metadata"]["name"])
    kube.wait_for_end(worker["metadata"]["name"])
    gate.open()

    outcome = running.result()
    assert (outcome.state, outcome.restarts) == ("Succeeded", 0)


def bind(kube, node):
    """Do the scheduler's work for the worker that waits for it, and return that pod."""
    (pod,) = wait_for(lambda: [each for each in kube.pods("worker") if "nodeName" not in each["spec"]])
    name = pod["metadata"]["name"]
    binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": node}}
    path = f"/api/v1/namespaces/{kube.namespace}/pods/{name}/binding"
    kube.request("POST", path, json={"apiVersion": "v1", "kind": "Binding"} | binding)
    return pod


@pytest.mark.parametrize("transport", ["agent", pytest.param("ssh", marks=pytest.mark.matrix)])
def test_a_worker_that_its_kubelet_refuses_is_replaced_on_another_node(runner, kube, nodes, transport):
    wrong, right = nodes.names
    worker = nodes.on(right) | {"template": {"spec": {"schedulerName": "by-hand"}}}
    running = runner.run(worker=worker, transport=transport)

    bind(kube, wrong)

    bind(kube, right)
    outcome = running.result()
    assert outcome.avoid_nodes == (wrong,)
    assert (outcome.state, outcome.restarts) == ("Succeeded", 0)
    assert "Pod was rejected" in running.log


@pytest.mark.matrix
def test_a_worker_that_is_refused_wherever_it_may_go_ends_the_job(runner, kube):
    running = runner.run(worker={"node_name": HEALTHY}, resources_per_worker={"cpu": 900}, max_restarts=1)

    outcome = running.result()

    assert (outcome.state, outcome.restarts, outcome.will_restart) == ("Disrupted", 1, False)
    assert "OutOfcpu" in outcome.report.headline
    assert kube.pods() == []
