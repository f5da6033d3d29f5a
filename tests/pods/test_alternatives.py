"""A job that finds no capacity moves on to its next alternative."""

import json

import pytest

from tests.support.manifests import pytorch_job
from tests.support.matrix import usually
from tests.support.scarcity import gpu_pool

NOWHERE = {"node_selector": {"pool": "full"}}
ANYWHERE = {"pod": {"node_selector": None}}
KINDS = {
    "mpi": {"workers": 2},
    "pytorch": {"kind": "pytorch", "workers": 2, "independent_ranks": True},
    "chainer": {"kind": "chainer", "worker_sets": {"a": {}}},
    "mxnet": {"kind": "mxnet", "workers": 1},
}
SAYS_RESTART = 'echo "restart $AIRFLOW_MPI_RESTART"'


def limit_pods(kube, count):
    kube.add("ResourceQuota", "team", spec={"hard": {"pods": str(count)}})
    kube.wait_for(lambda: kube.get("resourcequotas", "team")["status"].get("hard"))


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.kind(kind), pytest.mark.matrix]) for kind in KINDS]
)
def test_every_kind_moves_on_when_no_node_takes_its_pods(run_job, kube, backend, kind):
    job = KINDS[kind] | {"command": SAYS_RESTART, "pod": NOWHERE, "time_limits": {"capacity": 3}}

    run = run_job(job | {"alternatives": [{"labels": {"second": "try"}}, ANYWHERE]}, backend)

    assert (run.code, run.value["alternative"], run.value["restarts"]) == (0, 2, 0), run
    assert "restart 0" in run.log
    assert "Moving on to alternative 2. With alternative 1, it waited for 0:00:03" in run.log
    assert "didn't match Pod's node affinity/selector" in run.log
    kube.wait_for_no_pods()


@pytest.mark.matrix
@pytest.mark.kind("pytorch")
def test_a_manifest_moves_on(run_job, backend):
    manifest = pytorch_job(["sh", "-c", "sleep 3"], {"Master": 1}, pod={"nodeSelector": {"pool": "full"}})
    other = pytorch_job(["sh", "-c", "sleep 3"], {"Master": 1})
    job = {"kind": "pytorch", "image": None, "manifest": manifest, "time_limits": {"capacity": 2}}

    run = run_job(job | {"alternatives": [{"manifest": other}]}, backend)

    assert (run.code, run.value["alternative"]) == (0, 1), run


def test_after_a_fault_it_moves_with_its_checkpoints_and_its_budget(
    start_job, kube, pool, training, tmp_path
):
    with gpu_pool(kube, "a100") as other:
        pool.resize(2)
        other.resize(1)
        job = training.job(
            workers=2,
            command='echo "$AIRFLOW_MPI_RESTART" >> /checkpoints/runs; exec python3 /train.py',
            checkpoints={"host_path": str(tmp_path / "models")},
            time_limits={"capacity": 5},
            max_restarts=1,
            alternatives=[{"workers": 1, **other.one_each}],
            **pool.one_each,
        )
        (tmp_path / "models").mkdir()
        running = start_job(job)
        before = training.pods(0)

        pool.resize(1)
        kube.evict(before[1])

        assert len(training.pods(1)) == 1
        assert before[0] not in kube.names("pods")
        training.end()
        run = running.wait()
    value = run.value
    assert (run.code, value["alternative"], value["restarts"], value["workers"]) == (0, 1, 1, 1), run
    assert training.first_step(1) > 0
    assert (tmp_path / "models" / value["checkpoints"]["sub_path"] / "runs").read_text().split() == list(
        "001"
    )
    assert value["gpu_seconds"] > 2 * 5


@pytest.mark.parametrize("rule", usually(["quota"], ["quota", "limit-range"]))
def test_it_moves_at_once_from_where_it_can_never_be_admitted(run_job, kube, rule):
    if rule == "quota":
        limit_pods(kube, 3)
    else:
        limit = {"type": "Container", "max": {"cpu": "100m"}, "default": {"cpu": "10m"}}
        kube.add("LimitRange", "team", spec={"limits": [limit]})
    large = {"workers": 3, "resources_per_worker": {"cpu": "101m"}}
    small = {"workers": 1, "resources_per_worker": None}

    run = run_job({"command": "true", "alternatives": [small]} | large)

    assert (run.code, run.value["alternative"]) == (0, 1), run
    words = "it needs 4 of pods, and ResourceQuota team allows 3" if rule == "quota" else "maximum cpu usage"
    assert words in run.log


@pytest.mark.matrix
def test_it_waits_its_time_for_a_quota_that_is_only_used_up(start_job, kube):
    limit_pods(kube, 2)
    kube.add(
        "Pod", "other", spec={"containers": [{"name": "main", "image": "none"}], "nodeSelector": {"a": "b"}}
    )
    running = start_job({"command": "true", "alternatives": [{"workers": 2}]})
    running.wait_for_log("exceeded quota")

    kube.delete("pods", "other")

    assert running.wait().value["alternative"] == 0


@pytest.mark.matrix
def test_it_moves_only_when_fewer_than_min_workers_fit(start_job, kube, pool, training):
    pool.resize(2)
    elsewhere = {"resources_per_worker": None}
    job = training.job(workers=3, min_workers=2, time_limits={"capacity": 4}, alternatives=[elsewhere])
    running = start_job(job | pool.one_each)
    before = training.pods(0)
    assert len(before) == 2

    pool.resize(1)
    kube.evict(before[1])

    assert len(training.pods(1)) == 3
    training.end()
    assert running.wait().value["alternative"] == 1


@pytest.mark.parametrize(
    ("mistake", "cause"),
    usually(
        [({"command": "sleep 4; exit 3"}, "program")],
        [
            ({"command": "sleep 4; exit 3"}, "program"),
            ({"command": "true", "image": "Not/An:Image"}, "rejected"),
            ({"command": "true", "mounts": {"/token": {"secret": "missing"}}}, "start-timeout"),
        ],
    ),
)
def test_the_jobs_own_mistake_never_moves_it(run_job, mistake, cause):
    limits = {"capacity": 3, "start": 12 if cause == "start-timeout" else 600}

    run = run_job(mistake | {"time_limits": limits, "alternatives": [{"workers": 2}]})

    assert (run.value["failure"]["cause"], run.value["alternative"]) == (cause, 0), run


@pytest.mark.matrix
def test_the_last_alternative_waits_as_any_job_does(run_job, kube):
    limits = {"capacity": 60, "start": 3}

    run = run_job(
        {"command": "true", "pod": NOWHERE, "time_limits": limits, "alternatives": [{"workers": 2}]}
    )

    assert (run.value["failure"]["cause"], run.value["alternative"]) == ("start-timeout", 1), run
    assert kube.names("jobs", "airflow-mpi/kind") == []


@pytest.mark.matrix
def test_a_local_job_can_be_the_last_resort(run_job, cli):
    job = {"command": SAYS_RESTART, "pod": NOWHERE, "time_limits": {"capacity": 2}}

    run = run_job(job | {"alternatives": [{"backend": "local"}]})

    assert (run.code, run.value["backend"], run.value["alternative"]) == (0, "local", 1), run
    assert json.loads(cli("ls", "--json").out) == []
