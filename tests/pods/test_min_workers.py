"""A job with ``min_workers`` runs on the workers that fit, and changes its size in place."""

import itertools

import pytest

from tests.support import scarcity
from tests.support.manifests import pytorch_job
from tests.support.matrix import usually
from tests.support.training import DDP, REPORT, assert_trained_together
from tests.support.training import IMAGE as TORCH_IMAGE
from tests.support.training import training as torch_job

KINDS = {
    "pytorch": {},
    "mpi": {"kind": "mpi"},
    "mpich": {"kind": "mpi", "image": "airflow-mpi-mpich:dev", "mpi_implementation": "MPICH"},
    "own-mpirun": {
        "kind": "mpi",
        "command": None,
        "launcher": {"command": "mpirun -np $AIRFLOW_MPI_NP python3 /train.py"},
    },
}


def sizes(outcome):
    return [step.workers for step in outcome.timeline if step.state == "Running"]


def gpu_seconds_by_timeline(outcome):
    workers = 0
    total = 0
    for step, following in itertools.pairwise(outcome.timeline):
        workers = step.workers or workers
        total += workers * (following.at - step.at)
    return total


@pytest.mark.parametrize("name", usually(["mpi"], KINDS))
def test_it_starts_small_grows_and_goes_on_without_a_lost_worker(runner, kube, pool, training, name):
    pool.resize(2)
    job = training.job(**KINDS[name], workers=3, min_workers=2, max_restarts=1, **pool.one_each)
    running = runner.run(**job)
    first = training.pods(0)
    running.wait_for("on 2 of 3 workers; pod")

    pool.resize(3)
    second = training.pods(1)
    pool.resize(2)
    kube.evict(second[1])
    third = training.pods(2)
    training.end()

    outcome = running.result()
    assert (len(first), len(second)) == (2, 3)
    assert set(first) < set(second)
    assert third == [second[0], second[2]]
    assert 0 < training.first_step(1) < training.first_step(2), "The ranks had their grace period."
    assert (outcome.state, outcome.restarts, outcome.uncounted_restarts) == ("Succeeded", 2, 1)
    assert (outcome.summary()["workers"], outcome.gpus, sizes(outcome)) == (2, 2, [2, 3, 2])
    # While it waited for a successor, the timeline still has three workers.
    gap = outcome.timeline[-2].at - max(step.at for step in outcome.timeline if step.state == "Disrupted")
    assert outcome.gpu_seconds == pytest.approx(gpu_seconds_by_timeline(outcome) - gap, abs=4)
    assert "the ranks have started on 3 of 3 workers" in running.log
    assert "another worker has arrived; an uncounted restart follows" in running.log
    kube.wait_for_no_pods()


def test_a_worker_makes_way_for_a_lead_that_has_lost_its_place(runner, kube, pool, training):
    pool.resize(3)
    running = runner.run(**training.job(workers=3, min_workers=2, **pool.one_each))
    lead, *workers = training.pods(0)

    pool.resize(2)
    kube.evict(lead)

    new_lead, worker = training.pods(1)
    training.end()
    outcome = running.result()
    assert new_lead != lead
    assert worker in workers
    assert (outcome.state, outcome.restarts, outcome.workers) == ("Succeeded", 1, 2)


@pytest.mark.matrix
def test_it_changes_its_size_while_nothing_watches(runner, kube, pool, training):
    pool.resize(1)
    ref = runner.start(**training.job(workers=2, min_workers=1, max_restarts=0, **pool.one_each))
    assert len(training.pods(0)) == 1
    pool.resize(2)
    assert len(training.pods(1)) == 2
    training.end()

    outcome = runner.supervise(ref, get_logs=False).result()

    assert (outcome.state, outcome.restarts, sizes(outcome)) == ("Succeeded", 1, [1, 2])
    assert outcome.gpu_seconds == pytest.approx(gpu_seconds_by_timeline(outcome), abs=3)


@pytest.mark.matrix
@pytest.mark.parametrize("kind", ["pytorch", "mpi"])
def test_under_a_quota_the_lead_comes_first(runner, kube, training, kind):
    kube.add("ResourceQuota", "pods", spec={"hard": {"pods": "3"}})
    kube.wait_for(lambda: kube.get("resourcequotas", "pods")["status"].get("hard"))
    running = runner.run(**training.job(kind, workers=5, min_workers=2))

    pods = training.pods(0)
    training.end()

    assert running.result().workers == len(pods) == (3 if kind == "pytorch" else 2)


@pytest.mark.matrix
def test_a_bug_in_a_smaller_job_is_still_a_bug(runner, pool, training):
    pool.resize(2)
    running = runner.run(**training.job(workers=3, min_workers=2, **pool.one_each))
    training.pods(0)

    training.end(7)

    outcome = running.result()
    assert (outcome.state, outcome.cause, outcome.report.exit_code) == ("Failed", "program", 7)


@pytest.mark.matrix
@pytest.mark.parametrize("command", [["python", "/train.py"], ["torchrun", "/train.py"]])
def test_fewer_pytorch_ranks_train_together(run_job, pool, command):
    pool.resize(2)
    job = torch_job(DDP, command, workers=3, min_workers=2, slots_per_worker=1, **pool.one_each)

    run = run_job(job)

    assert_trained_together(run, 2)
    assert run.value["workers"] == 2


def elastic_manifest(pool, command, roles):
    container = {"resources": {"limits": {pool.resource: 1}}}
    policy = {"minReplicas": 2, "maxReplicas": 3, "nProcPerNode": 1}
    return pytorch_job(command, roles, TORCH_IMAGE, container=container, elasticPolicy=policy)


@pytest.mark.matrix
def test_an_elastic_manifest_trains_with_the_pods_that_fit(run_job, pool):
    pool.resize(2)
    command = ["torchrun", "--no-python", "python", "-c", REPORT + DDP]

    run = run_job(elastic_manifest(pool, command, {"Worker": 3}))

    assert_trained_together(run, 2, tag=False)


@pytest.mark.parametrize(
    "roles", usually([{"Worker": 3}], [{"Worker": 3}, {"Master": 1, "Worker": 2}]), ids=str
)
def test_an_elastic_manifest_shrinks_and_grows(start_job, kube, pool, training, roles):
    pool.resize(3)
    command = ["torchrun", "--no-python", "python", "-c", scarcity.PROGRAM]
    job = training.job(manifest=elastic_manifest(pool, command, roles), image=None, command=None, files=None)
    running = start_job(job)
    before = training.pods(0)

    pool.resize(2)
    kube.evict(before[1])
    assert sorted(training.pods(1)) == sorted([before[0], before[2]])
    pool.resize(3)
    assert len(training.pods(2)) == 3
    training.end()

    run = running.wait()
    assert (run.code, run.value["restarts"], run.value["workers"]) == (0, 2, 3), run


@pytest.mark.matrix
def test_it_goes_on_without_a_dead_node_and_grows_when_that_returns(runner, kube, nodes, training):
    apart = {"labelSelector": {"matchLabels": {"one": "a-node"}}, "topologyKey": "kubernetes.io/hostname"}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    pod = {"tolerations": nodes.anywhere["tolerations"], "affinity": affinity}
    running = runner.run(**training.job(workers=3, min_workers=2, pod=pod, labels={"one": "a-node"}))
    places = [kube.get("pods", name)["spec"]["nodeName"] for name in training.pods(0)[1:]]
    node = next(name for name in places if name in nodes.names)

    nodes.cut(node)
    assert len(training.pods(1)) == 2
    nodes.mend(node)
    assert len(training.pods(2)) == 3
    training.end()

    assert (running.result().state, sizes(running.result())) == ("Succeeded", [3, 2, 3])
