"""``alternatives``, ``min_workers`` and pauses: what is refused, and the verdicts that need no cluster."""

from dataclasses import replace
from pathlib import Path

import pytest
from airflow.sdk import DAG

from airflow_mpi_provider import PyTorchJobOperator
from airflow_mpi_provider.agent import events
from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.job.stored.status import Cause, Pause, State
from airflow_mpi_provider.job.stored.tracking import Attempt, Elasticity, Limits, TaskKey
from airflow_mpi_provider.kubernetes.backend.decode import event_owner
from airflow_mpi_provider.kubernetes.controllers import candidates
from airflow_mpi_provider.kubernetes.renderer import Target, choose_target, render
from airflow_mpi_provider.kubernetes.states.assess import Timers, assess
from airflow_mpi_provider.kubernetes.states.snapshot import Event
from airflow_mpi_provider.runner.parsing.parse import parse_task
from airflow_mpi_provider.runner.status_tracker import StatusTracker
from airflow_mpi_provider.testing import check_dag
from airflow_mpi_provider.ui import pages
from airflow_mpi_provider.ui.entries import Entry
from tests.support.manifests import pytorch_job
from tests.support.snapshots import LAUNCHER, NAME, T0, WORKERS, deleted, exited, holds, job, pending, resumed
from tests.support.statuses import BEGUN, MARKUP, status

JOB = {"image": "x", "command": "python train.py", "workers": 4}
NATIVE = Target("native", "ns")
TORCHRUN = ["torchrun", "train.py"]
POLICY = {"minReplicas": 2, "maxReplicas": 4}


def parse(kind="pytorch", **params):
    return parse_task(kind, JOB | params, Path())


def plan(spec, target=NATIVE, **attempt):
    return render(spec, Attempt(job_id="0" * 32, **attempt), target)


def manifest_spec(manifest, **params):
    return parse_task(None, {"manifest": manifest} | params, Path()).spec


class TestAlternatives:
    def test_each_is_merged_over_the_tasks_own_parameters(self):
        task = parse(
            job_defaults={"env_vars": {"A": "default"}, "kubernetes_conn_id": "home"},
            pod={"node_selector": {"pool": "h100"}, "service_account_name": "trainer"},
            alternatives=[
                {"pod": {"node_selector": {"pool": "a100"}}, "workers": 8},
                {"kubernetes_conn_id": "away"},
            ],
        )

        own, first, second = task.alternatives
        assert (first.spec.pod.node_selector, first.spec.pod.service_account_name) == (
            {"pool": "a100"},
            "trainer",
        )
        assert (first.spec.workers, first.spec.env_vars["A"].value) == (8, "default")
        assert [each.kubernetes_conn_id for each in task.alternatives] == ["home", "home", "away"]
        assert second.spec == own.spec

    def test_they_are_no_part_of_the_digest(self):
        assert parse(alternatives=[{"workers": 2}]).spec.digest() == parse().spec.digest()

    @pytest.mark.parametrize(
        "given", ["[{'workers': 2}]", '[{"workers": "2"}]', {"workers": 2}, ['{"workers": 2}']]
    )
    def test_a_template_may_give_them_as_text(self, given):
        assert [each.spec.workers for each in parse(alternatives=given).alternatives] == [4, 2]

    @pytest.mark.parametrize(
        ("params", "words"),
        [
            (
                {"alternatives": [{}, {"wrokers": 2}]},
                "alternatives[1].wrokers: unknown key; did you mean workers?",
            ),
            ({"alternatives": ["a100"]}, "alternatives[0]: must be a mapping"),
            ({"alternatives": [{}] * 21}, "at most 20"),
            ({"alternatives": [{"deferrable": True}]}, "alternatives[0].deferrable: is the same for all"),
            ({"alternatives": [{"alternatives": []}]}, "alternatives[0].alternatives: is the same for all"),
            ({"alternatives": [{"kubernetes_conn_id": " "}]}, "alternatives[0].kubernetes_conn_id"),
            ({"alternatives": [{}], "wait": False}, "alternatives: needs wait=True"),
            (
                {"alternatives": [{"workers": 2}], "min_workers": 3},
                "alternatives[0].min_workers: must not exceed",
            ),
            (
                {"alternatives": [{"namespace": "b"}], "checkpoints": {"pvc": "m"}},
                "[0].checkpoints: is required",
            ),
            (
                {"alternatives": [{"kubernetes_conn_id": "b"}], "checkpoints": {"pvc": "m"}},
                "checkpoints: is required",
            ),
            ({"time_limits": {"capacity": 0}}, "time_limits.capacity: must be more than 0"),
        ],
    )
    def test_a_mistake_names_its_path(self, params, words):
        with pytest.raises(InvalidJobError) as raised:
            parse(**params)
        assert words in str(raised.value)

    def test_check_dag_checks_them_all(self):
        with DAG("nightly") as dag:
            queued = {"scheduling": {"kueue": "team"}}
            unknown = {"workers": "{{ ti.xcom_pull('plan') }}"}
            PyTorchJobOperator(task_id="queued", min_workers=2, alternatives=[queued], **JOB)
            PyTorchJobOperator(task_id="unknown", alternatives=[unknown], **JOB)

        with pytest.raises(InvalidJobError, match=r"alternatives\[0\].*Kueue's queue team") as raised:
            check_dag(dag)
        assert str(raised.value).startswith("The DAG nightly has 1 mistake")


class TestMinWorkers:
    @pytest.mark.parametrize(
        ("kind", "params", "words"),
        [
            ("pytorch", {"min_workers": 5}, "must not exceed workers"),
            ("pytorch", {"command": "torchrun --nnodes=4 a.py"}, "--nnodes=4"),
            ("pytorch", {"scheduling": {"kueue": "team"}}, "admits all of a job's pods or none"),
            (
                "pytorch",
                {"labels": {"kueue.x-k8s.io/queue-name": "team"}},
                "admits all of a job's pods or none",
            ),
            ("mpi", {"scheduling": {"gang": "volcano"}}, "places all of a job's pods or none"),
            ("mpi", {"mpirun_args": "-np 4"}, "asks for 4 ranks"),
            ("mpi", {"backoff_limit": 1}, "backoff_limit"),
            ("mpi", {"transport": "ssh"}, 'Give transport="agent"'),
            ("mxnet", {}, "min_workers: unknown key"),
        ],
    )
    def test_what_needs_all_workers_is_refused(self, kind, params, words):
        with pytest.raises(InvalidJobError) as raised:
            plan(parse(kind, **{"min_workers": 2} | params).spec)
        assert words in str(raised.value)

    @pytest.mark.parametrize(
        ("target", "words"),
        [
            (Target("kubeflow", "ns"), 'Use backend="native"'),
            (replace(NATIVE, default_queue="default"), "queue default"),
            (replace(NATIVE, has_success_policy=False), "Kubernetes 1.31"),
        ],
    )
    def test_so_is_a_cluster_that_cannot_allow_it(self, target, words):
        with pytest.raises(InvalidJobError, match=words):
            plan(parse("mpi", min_workers=2).spec, target)

    def test_auto_runs_it_natively_and_the_full_size_changes_nothing(self):
        elastic, fixed = (parse(min_workers=count).spec for count in (2, 4))
        served = candidates(fixed)[0]
        assert [choose_target(spec, "ns", served)[0].backend for spec in (elastic, fixed)] == [
            "native",
            "kubeflow",
        ]

    def test_an_elastic_policy_gives_it(self):
        made = plan(manifest_spec(pytorch_job(TORCHRUN, {"Worker": 3}, elasticPolicy=POLICY)))
        assert (made.record.elasticity.optional_workers, made.notes) == (1, ())

    @pytest.mark.parametrize(
        ("command", "params", "words"),
        [
            (["python", "a.py"], {}, "does not show a launcher"),
            (["torchrun", "--rdzv_endpoint=old-worker-1:1", "a.py"], {}, "--rdzv-endpoint=old-worker-1:1"),
            (["torchrun", "--nnodes=3", "a.py"], {}, "--nnodes=3"),
            (["torchrun", "--rdzv_backend=etcd", "a.py"], {}, "outside the job"),
            (TORCHRUN, {"scheduling": {"kueue": "team"}}, "queue team"),
        ],
    )
    def test_a_manifest_that_cannot_have_it_runs_whole_unless_the_task_asks(self, command, params, words):
        manifest = pytorch_job(command, {"Worker": 3}, elasticPolicy=POLICY)

        made = plan(manifest_spec(manifest, **params))

        assert made.record.elasticity is None
        assert words in made.notes[0]
        with pytest.raises(InvalidJobError, match=words):
            plan(manifest_spec(manifest, min_workers=2, **params))

    def test_a_quota_has_to_hold_only_that_many(self):
        spec = parse(min_workers=3, resources_per_worker={"gpu": 8}).spec
        needs = plan(spec, can_move=True).record.quota_needs
        assert (needs["pods"], needs["requests.nvidia.com/gpu"]) == (3, 24)


UNPLACED = pending("worker", 1, node="", unscheduled=holds("PodScheduled", 0, message="no GPUs"))
MOVABLE = {"can_move": True, "limits": Limits(start=600, capacity=100), "quota_needs": {"requests.cpu": 6}}
HEALING = MOVABLE | {"agent": True, "replaces_workers": True, "renumbers_workers": True}
QUEUED = {"suspended": True, "queue": "team"}


def quota(requested, limited):
    amounts = f"requested: requests.cpu={requested}, used: requests.cpu=2, limited: requests.cpu={limited}"
    return Event("Job", f"{NAME}-worker", "FailedCreate", f"forbidden: exceeded quota: q, {amounts}", T0)


def kueue(message):
    return Event("Workload", NAME, "Pending", message, T0)


def restarting(snapshot, at):
    fault = events.Fault(events.DISRUPTION, "evicted", 0, T0 + at, T0 + at)
    return replace(snapshot, agent=events.AgentState(events.RESTARTING, started_at=T0 + 6, faults=(fault,)))


TOO_LARGE = "insufficient quota for cpu in flavor a, request > maximum capacity (6 > 4)"
MOVES_AT = {
    "no node": (job(LAUNCHER, WORKERS[0], UNPLACED, **MOVABLE), 100),
    "a queue": (job(root=QUEUED, **MOVABLE), 100),
    "a shorter queued limit": (job(root=QUEUED, **MOVABLE | {"limits": Limits(queued=30, capacity=100)}), 30),
    "a queue that is too small": (job(root=QUEUED, events=[kueue(TOO_LARGE)], **MOVABLE), 0),
    "a flavor that is only full": (
        job(
            root=QUEUED,
            events=[kueue(f"{TOO_LARGE}, insufficient unused quota for cpu in flavor b")],
            **MOVABLE,
        ),
        100,
    ),
    "a quota that is used up": (job(LAUNCHER, events=[quota(2, 6)], **MOVABLE), 100),
    "a quota below the job": (job(LAUNCHER, events=[quota(2, "5500m")], **MOVABLE), 0),
    "a quota below one pod": (job(LAUNCHER, events=[quota(8, 7)], **MOVABLE), 0),
    "no node after a fault": (restarting(job(LAUNCHER, WORKERS[0], UNPLACED, **HEALING), 900), 1000),
}
STAYS = {
    "the last alternative": job(LAUNCHER, WORKERS[0], UNPLACED, limits=Limits(capacity=100)),
    "an image that is being pulled": job(LAUNCHER, WORKERS[0], pending("worker", 1), **MOVABLE),
    "a launcher that comes after its workers": job(pending("worker", 0), pending("worker", 1), **MOVABLE),
    "a suspension by hand": job(root={"suspended": True}, **MOVABLE),
    "enough for min_workers": job(
        LAUNCHER, WORKERS[0], UNPLACED, elasticity=Elasticity(optional_workers=1), **HEALING
    ),
    "a pause": job(root=QUEUED | {"pause": Pause(at=T0)}, **MOVABLE),
}


@pytest.mark.parametrize("name", MOVES_AT)
def test_when_a_job_moves(name):
    snapshot, seconds = MOVES_AT[name]
    assert assess(snapshot, T0 + seconds).cause is Cause.CAPACITY
    if seconds:
        before = assess(snapshot, T0 + seconds - 1)
        assert (before.cause, before.recheck_at) == (None, T0 + seconds)


@pytest.mark.parametrize("name", STAYS)
def test_when_it_does_not(name):
    assert not assess(STAYS[name], T0 + 500).state.terminal


@pytest.mark.parametrize("workload", [NAME, f"job-{NAME}-master-1a2b3", f"pytorchjob-{NAME}-1a2b3"])
def test_kueues_events_reach_their_job(workload):
    assert event_owner({"involvedObject": {"kind": "Workload", "name": workload}}) == NAME


def paused(*pods, resumed_at=None, **record):
    pause = Pause(at=T0 + 50, resumed_at=resumed_at, running_since=T0 + 5, gpus=2)
    ended = [holds("FailureTarget", 50, "DeadlineExceeded")]
    return job(*pods, conditions=ended, root={"pause": pause}, limits=Limits(run=60, stall=60), **record)


class TestPause:
    def test_only_the_tasks_deadline_ends_it(self):
        assert assess(paused(), T0 + 9000, Timers(silent_since=T0)).state is State.PAUSED
        assert assess(paused(), T0 + 9000, Timers(deadline=T0 + 8000)).cause is Cause.DEADLINE

    def test_ranks_that_save_and_exit_with_0_have_not_succeeded(self):
        lead = exited(deleted(replace(LAUNCHER, wrapped=False), 50), 0, 55)
        assert assess(paused(lead), T0 + 56).state is State.PAUSED

    def test_a_success_just_before_it_stands(self):
        assert assess(paused(exited(LAUNCHER, 0, 49)), T0 + 56).state is State.SUCCEEDED

    def test_the_next_attempt_waits_for_the_pods_and_uses_no_restart(self):
        assert assess(paused(deleted(LAUNCHER, 50), resumed_at=T0 + 52), T0 + 53).state is State.PAUSED
        snapshot = paused(resumed_at=T0 + 1050, max_restarts=0)
        verdict = assess(snapshot, T0 + 1050)
        tracker = StatusTracker(snapshot)
        tracker.note(snapshot, verdict, T0 + 1050)

        ended = tracker.status(snapshot, verdict, T0 + 1050)

        assert (ended.cause, ended.will_restart, ended.is_restart_counted) == (Cause.PAUSE, True, False)
        assert (ended.run_seconds, ended.gpu_seconds, ended.paused_seconds, ended.goodput) == (
            45,
            90,
            1000,
            1,
        )


def test_run_time_counts_once_if_the_resumption_is_stamped_after_the_pods_have_started():
    snapshot = job(LAUNCHER, *WORKERS, conditions=[resumed(6)])
    tracker = StatusTracker(snapshot)
    for now in (T0 + 10, T0 + 20, T0 + 30):
        verdict = assess(snapshot, now)
        tracker.note(snapshot, verdict, now)
    assert tracker.status(snapshot, verdict, now).run_seconds == 25


def test_the_page_shows_a_pause_the_size_and_why_the_job_has_moved():
    timeline = [{"state": "Running", "at": BEGUN, "workers": 3}, {"state": "Paused", "at": BEGUN + 6000}]
    shown = status(state="Paused", alternative=1, moves=[f"It waited. {MARKUP}"], timeline=timeline)
    entry = Entry(TaskKey(dag_id="d", task_id="t", run_id="r"), True, shown)

    html = pages.job(entry, pages.Details(None, []), BEGUN + 9000)

    assert all(
        text in html for text in ("badge paused", "on 3 workers", "moved to alternative 1", "It waited.")
    )
    assert MARKUP not in html
    later = entry.at(BEGUN + 9000)
    assert (later.gpu_seconds, later.lost_seconds) == (shown.gpu_seconds, shown.lost_seconds)
