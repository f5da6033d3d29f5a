"""Jobs under a real Kueue, whenever one runs in the sandbox."""

import re

import pytest
import yaml

from airflow_mpi_provider.job.stored.tracking import Attempt, new_job_id
from airflow_mpi_provider.kubernetes.renderer import Target, render
from airflow_mpi_provider.runner.parsing.parse import parse_job
from sandbox.layout import CHECKOUT
from tests.pods.test_pause import listed, live_pods
from tests.pods.test_replacement import Notes, lead_of
from tests.support.kube import wait_for
from tests.support.placement import RUNS_UNTIL_RESTARTED, preferring

QUEUE = "team"
# Kueue counts requests, and the node is small.
JOB = {"workers": 2, "resources_per_worker": {"requests": {"cpu": "5m"}}, "scheduling": {"kueue": QUEUE}}
QUOTA = "10m"
PROGRAM = """
echo "up as $AIRFLOW_MPI_JOB_ID" | tee -a /signals/$NAME.starts
until [ -e /signals/$NAME ]; do sleep 0.5; done
"""


def resource_groups(flavor, **limits):
    quotas = {"cpu": QUOTA, "memory": "1Ti"} | limits
    resources = [{"name": key, "nominalQuota": quota} for key, quota in quotas.items()]
    return [{"coveredResources": list(quotas), "flavors": [{"name": flavor, "resources": resources}]}]


@pytest.fixture
def queue(kube):
    """A queue for this namespace alone, with room for one job. Yields the name of a high priority class."""
    if not kube.serves("clusterqueues"):
        pytest.skip("Kueue does not run in the sandbox.")
    name = kube.namespace
    spec = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}},
        "preemption": {"withinClusterQueue": "LowerPriority"},
        "resourceGroups": resource_groups(name),
    }
    try:
        kube.add("ResourceFlavor", name)
        kube.add("WorkloadPriorityClass", name, value=1000)
        kube.add("ClusterQueue", name, spec=spec)
        kube.add("LocalQueue", QUEUE, spec={"clusterQueue": name})
        yield name
    finally:
        for plural in ("clusterqueues", "workloadpriorityclasses", "resourceflavors"):
            kube.delete(plural, name)


@pytest.fixture
def queued_backend(queue, backend, job_kind, kube):
    if backend == "kubeflow" and job_kind == "mpi" and kube.serves("mpijobs") != "v2beta1":
        pytest.skip("Kueue manages MPIJob v2beta1 only.")
    return backend


def scheduled(kube):
    """The pods that hold resources."""
    return [pod["metadata"]["name"] for pod in kube.pods() if pod["spec"].get("nodeName")]


def waiting(name, signals):
    """A job that runs until `signals` has a file of its name."""
    mounts = {"/signals": {"host_path": str(signals)}}
    return {"name": name, "command": PROGRAM, "env_vars": {"NAME": name}, "mounts": mounts}


def starts(name, signals):
    """From a file, since the task's log leaves out MXNet's servers."""
    file = signals / f"{name}.starts"
    return file.read_text().splitlines() if file.exists() else []


def test_a_second_job_queues_and_a_preempted_one_resumes(queued_backend, queue, kube, start_job, tmp_path):
    signals = tmp_path / "signals"
    signals.mkdir()

    def start(name, **more):
        return start_job(JOB | waiting(name, signals) | more, queued_backend)

    first = start("first", max_restarts=0)
    wait_for(lambda: len(starts("first", signals)) == 2, "both ranks of the first job")

    second = start("second")
    second.wait_for_log(f"waiting to be admitted by queue {QUEUE}")
    assert all(name.startswith("first-") for name in scheduled(kube))

    urgent = start("urgent", scheduling={"kueue": QUEUE, "priority_class": queue})
    urgent.wait_for_log("up as ")
    wait_for(lambda: "to be admitted" in first.log.rpartition("up as ")[2], "the first job to queue again")
    assert not starts("second", signals)

    for name in ("urgent", "first", "second"):
        (signals / name).touch()
    ends = [running.wait() for running in (urgent, first, second)]

    assert [(end.code, end.value["restarts"]) for end in ends] == [
        (0, 0),
        (0, queued_backend == "native"),
        (0, 0),
    ], ends
    assert len(starts("first", signals)) == 4
    assert len(set(starts("first", signals))) == 1, "The checkpoint key must survive the preemption."
    kube.wait_for_no_pods()
    wait_for(
        lambda: not kube.get("clusterqueues", queue)["status"]["admittedWorkloads"], "the quota to be free"
    )


def test_a_job_that_never_fits_ends_at_its_limit_and_leaves_the_queue(queued_backend, queue, kube, run_job):
    end = run_job(JOB | {"workers": 6, "command": ["true"], "time_limits": {"queued": 5}}, queued_backend)

    assert end.code == 1
    assert "time_limits.queued" in end.log
    kube.wait_for_no_pods()
    wait_for(
        lambda: not kube.get("clusterqueues", queue)["status"]["pendingWorkloads"], "the queue to be empty"
    )


@pytest.mark.matrix
@pytest.mark.parametrize(
    "job",
    [
        {"kind": "chainer", "scheduling": {"kueue": QUEUE}},
        {"kind": "chainer", "worker_sets": {"a": {}}, "scheduling": {"kueue": QUEUE}},
        {"kind": "mxnet", "scheduling": {"kueue": QUEUE}},
        {"kind": "pytorch", "workers": 2, "scheduling": {"kueue": QUEUE}},
        {"kind": "mpi"},
    ],
    ids=["one pod", "chainer", "mxnet", "pytorch", "the queue named default"],
)
def test_a_native_job_of_any_kind_waits_whole_for_its_queue(queue, kube, start_job, job):
    name = QUEUE if "scheduling" in job else "default"
    if name != QUEUE:
        kube.add("LocalQueue", name, spec={"clusterQueue": queue})
    groups = resource_groups(queue, cpu="1")
    kube.patch("clusterqueues", queue, {"spec": {"stopPolicy": "Hold", "resourceGroups": groups}})
    running = start_job(job | {"command": ["true"]})
    running.wait_for_log(f"waiting to be admitted by queue {name}")
    assert len(wait_for(lambda: kube.names("workloads"))) == 1 and not scheduled(kube)

    kube.patch("clusterqueues", queue, {"spec": {"stopPolicy": "None"}})

    assert running.wait().code == 0
    wait_for(lambda: not kube.get("clusterqueues", queue)["status"]["admittedWorkloads"], "free quota")


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("job", "pods"),
    [
        ({"kind": "chainer", "worker_sets": {"a": {}}}, 2),
        ({"kind": "mxnet"}, 3),
        ({"kind": "pytorch", "workers": 2}, 2),
    ],
    ids=["chainer", "mxnet", "pytorch"],
)
def test_a_native_job_of_any_kind_is_preempted_and_resumes_whole(queue, kube, start_job, tmp_path, job, pods):
    groups = resource_groups(queue, cpu="1", pods=str(pods))
    kube.patch("clusterqueues", queue, {"spec": {"resourceGroups": groups}})
    signals = tmp_path / "signals"
    signals.mkdir()

    first = start_job(job | waiting("first", signals) | {"scheduling": {"kueue": QUEUE}, "max_restarts": 0})
    wait_for(lambda: len(starts("first", signals)) == pods, "every pod of the first job")
    scheduling = {"kueue": QUEUE, "priority_class": queue}
    urgent = start_job(waiting("urgent", signals) | {"kind": "chainer", "scheduling": scheduling})
    urgent.wait_for_log("up as ")
    wait_for(lambda: "to be admitted" in first.log.rpartition("up as ")[2], "the first job to queue again")
    wait_for(lambda: all(name.startswith("urgent-") for name in scheduled(kube)), "all its pods to go")

    for name in ("urgent", "first"):
        (signals / name).touch()
    ends = [running.wait() for running in (urgent, first)]

    assert [(end.code, end.value["restarts"]) for end in ends] == [(0, 0), (0, 1)], ends
    assert starts("first", signals) == starts("first", signals)[:1] * 2 * pods
    kube.wait_for_no_pods()


@pytest.mark.matrix
@pytest.mark.parametrize("dead", [("worker",), ("launcher", "worker")], ids=["a worker", "every pod"])
def test_pods_on_a_dead_node_give_their_quota_to_the_restart(queue, kube, nodes, runner, dead):
    placed = {role: preferring(nodes.names[0]) for role in dead}
    running = runner.run(**JOB, **placed, command=RUNS_UNTIL_RESTARTED).wait_for("run 0 began")

    nodes.cut(nodes.names[0])

    outcome = running.result()
    assert (outcome.state, outcome.restarts) == ("Succeeded", 1)
    wait_for(lambda: not kube.get("clusterqueues", queue)["status"]["admittedWorkloads"], "free quota")
    kube.wait_for_no_pods()


@pytest.mark.matrix
def test_evicted_pods_are_replaced_singly_within_the_jobs_quota(queue, kube, runner, tmp_path):
    notes = Notes(tmp_path / "notes")
    running = runner.run(**notes.job(**JOB))
    kept, taken = notes.pods(0)
    (workload,) = kube.list("workloads")

    kube.evict(taken)
    assert notes.pods(1)[0] == kept
    kube.evict(lead_of(kube))
    assert notes.pods(2)[0] == kept

    assert [each["metadata"]["uid"] for each in kube.list("workloads")] == [workload["metadata"]["uid"]]
    notes.end()
    assert (running.result().state, running.result().restarts) == ("Succeeded", 2)
    wait_for(lambda: not kube.get("clusterqueues", queue)["status"]["admittedWorkloads"], "free quota")
    kube.wait_for_no_pods()


def has_free_quota(kube, queue):
    status = kube.get("clusterqueues", queue)["status"]
    return not (status["admittedWorkloads"] or status["pendingWorkloads"])


@pytest.mark.matrix
@pytest.mark.parametrize(
    "kind", [pytest.param(each, marks=pytest.mark.kind(each)) for each in ("mpi", "pytorch")]
)
@pytest.mark.parametrize("is_too_large", [True, False], ids=["too large", "held"])
def test_a_job_that_its_queue_does_not_admit_moves_on(
    queued_backend, queue, kube, run_job, kind, is_too_large
):
    if not is_too_large:
        kube.patch("clusterqueues", queue, {"spec": {"stopPolicy": "Hold"}})
    job = JOB | {
        "kind": kind,
        "command": ["true"],
        "workers": 6 if is_too_large else 2,
        "time_limits": {"capacity": 600 if is_too_large else 4},
        "alternatives": [{"workers": 1, "scheduling": None}],
    }

    end = run_job(job, queued_backend)

    assert (end.code, end.value["alternative"], end.value["restarts"]) == (0, 1, 0), end
    assert ("its queue can never admit it" if is_too_large else "it waited for 0:00:04") in end.log
    kube.wait_for_no_pods()
    wait_for(lambda: has_free_quota(kube, queue), "the queue to be empty")


@pytest.mark.matrix
@pytest.mark.parametrize(
    "kind", [pytest.param(each, marks=pytest.mark.kind(each)) for each in ("mpi", "pytorch")]
)
def test_a_paused_job_gives_its_quota_back(queued_backend, queue, kube, start_job, cli, training, kind):
    running = start_job(training.job(kind, **JOB, max_restarts=0), queued_backend)
    training.pods(0)
    name = listed(cli)["name"]

    assert cli("pause", name).code == 0

    wait_for(lambda: has_free_quota(kube, queue), "the quota to be free")
    assert live_pods(kube) == []
    assert listed(cli)["state"] == "Paused"

    assert cli("resume", name).code == 0

    training.pods(1)
    training.end()
    end = running.wait()
    assert (end.code, end.value["restarts"]) == (0, 1), end
    assert training.first_step(1) > 0
    wait_for(lambda: has_free_quota(kube, queue), "the quota to be free")


@pytest.mark.matrix
@pytest.mark.kind("pytorch")
@pytest.mark.parametrize("workers", [1, 2])
def test_a_job_that_is_kept_as_its_record_leaves_its_queue(queued_backend, queue, kube, runner, workers):
    kube.patch("clusterqueues", queue, {"spec": {"stopPolicy": "Hold"}})
    job = JOB | {"kind": "pytorch", "workers": workers, "time_limits": {"queued": 4}}
    ref = runner.start(**job, backend=queued_backend)
    outcome = runner.supervise(ref).result()

    runner.finalize(outcome, keep_record=True)

    wait_for(lambda: has_free_quota(kube, queue), "the queue to be empty")
    assert runner.supervise(ref).result().cause == "queued-timeout"
    assert live_pods(kube) == []


def test_the_manuals_jobs_are_valid():
    examples = re.findall(r"```yaml\n(.*?)```", (CHECKOUT / "docs/scheduling.md").read_text(), re.DOTALL)
    attempt, target = Attempt(job_id=new_job_id()), Target("kubeflow", "training")

    queued, gang = [
        render(parse_job(None, yaml.safe_load(text), CHECKOUT), attempt, target) for text in examples
    ]

    assert queued.root["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] == "urgent"
    assert gang.root["spec"]["runPolicy"]["schedulingPolicy"]["minAvailable"] == 9
