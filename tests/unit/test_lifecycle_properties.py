"""What must hold for any order of statuses, and any crashes of whoever watches them."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.stored.status import Cause, State
from airflow_mpi_provider.job.stored.tracking import Limits
from airflow_mpi_provider.kubernetes.states.assess import Timers, assess
from airflow_mpi_provider.kubernetes.states.snapshot import Condition
from airflow_mpi_provider.runner.report.report import diagnose
from airflow_mpi_provider.runner.status_tracker import StatusTracker
from tests.support.snapshots import (
    EVICTED_BY_POLICY,
    LAUNCHER,
    T0,
    WORKERS,
    child,
    deleted,
    evicted,
    exited,
    holds,
    job,
    pending,
    resumed,
    running,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
moments = st.integers(5, 20)


@st.composite
def any_pod(draw, role, index):
    pod = draw(st.sampled_from([running, running, running, pending]))(role, index)
    if pod.main.started_at and (code := draw(st.sampled_from([0, 0, 0, None, 1, 143]))) is not None:
        word = draw(st.sampled_from(["", "terminated", "worker-lost w", "worker-terminated w"]))
        pod = exited(pod, code, draw(moments), word if code else "")
    if blow := draw(st.sampled_from([None, None, None, deleted, evicted])):
        pod = blow(pod, draw(moments))
    return pod


@st.composite
def any_snapshot(draw):
    """Also those that no cluster would show."""
    kind = FRAMEWORKS[draw(st.sampled_from(sorted(FRAMEWORKS)))]
    places = [(kind.lead, 0), ("worker", 0), ("worker", 1)]
    pods = [draw(any_pod(*place)) for place in places if draw(st.integers(0, 5)) < 5]
    condition = st.builds(
        Condition,
        st.sampled_from(["Running", "Succeeded", "Complete", "Failed", "Suspended"]),
        st.booleans(),
        moments.map(lambda second: T0 + second),
        st.sampled_from(["", "DeadlineExceeded", "MPIJobEvicted"]),
    )
    return job(
        *pods,
        conditions=draw(st.lists(condition, max_size=3, unique_by=lambda each: each.type)),
        kind=kind.name,
        backend=draw(st.sampled_from(["native", "kubeflow"])),
        root=draw(st.sampled_from([{}, {}, {"suspended": True}, {"deleting": True}, {"incomplete": True}])),
        backoff_limit=draw(st.sampled_from([0, 1, None])),
        limits=Limits(queued=100, start=100, run=100),
    )


@seeded
@given(any_snapshot())
def test_no_success_without_proof(snapshot):
    if assess(snapshot, T0 + 21).state is State.SUCCEEDED:
        deciding = snapshot.with_role(*snapshot.roles.deciding)
        everyone = 1 if snapshot.roles.hosting else 3
        by_pods = [pod.main.exit_code for pod in deciding] == [0] * everyone
        assert by_pods or (snapshot.root.succeeded and not snapshot.root.failed)
        assert not any(pod.main.exit_code and not pod.deleted_at for pod in deciding)


@seeded
@given(any_snapshot(), st.randoms(use_true_random=True))
def test_the_order_of_conditions_and_pods_decides_nothing(snapshot, random):
    def shuffled(items):
        return tuple(random.sample(items, len(items)))

    root = replace(snapshot.root, conditions=shuffled(snapshot.root.conditions))
    one, other = (
        assess(s, T0 + 90) for s in (snapshot, replace(snapshot, root=root, pods=shuffled(snapshot.pods)))
    )
    assert (one.state, one.cause) == (other.state, other.cause)


@seeded
@given(any_snapshot())
def test_waking_only_when_told_reaches_an_explained_end(snapshot):
    now, clocks = T0 + 21, Timers(deadline=T0 + 500)
    while not (verdict := assess(snapshot, now, clocks)).state.terminal:
        assert now < verdict.recheck_at <= T0 + 500
        now = verdict.recheck_at
    if verdict.state is not State.SUCCEEDED:
        assert verdict.cause
        assert verdict.reason
        assert diagnose(snapshot, verdict, {}).headline


def history(draw, fate):
    """What becomes of a native job from second 50 on, as (second, key, new value or None for gone)."""
    worker = WORKERS[0]
    end = 50 + draw(st.integers(0, 3))
    left, removed, noted, noted_too = (end + draw(st.integers(0, 3)) for _ in range(4))

    def failed(at, by_policy):
        return holds("Failed", at, message=EVICTED_BY_POLICY if by_policy else "backoff limit reached")

    if fate in ("success", "bug"):
        condition = failed(noted, False) if fate == "bug" else holds("Complete", noted)
        return [
            (end, "launcher", exited(LAUNCHER, int(fate == "bug"), end)),
            (left, "worker", exited(worker, 0, left)),
            (noted, "root", condition),
            # A node is drained of finished pods, too.
            (left + 3, "worker", evicted(exited(worker, 0, left), left + 3)),
            (left + 4, "worker", None),
        ]
    if fate == "launcher evicted":
        return [
            (50, "launcher", evicted(LAUNCHER, 50)),
            (end, "launcher", exited(evicted(LAUNCHER, 50), 143, end, "terminated")),
            (left, "worker", exited(worker, 0, left)),
            (noted, "root", failed(noted, True)),
            (max(noted, removed), "launcher", None),
        ]
    struck = (evicted if fate == "worker evicted" else deleted)(worker, 50)
    return [
        (50, "worker", struck),
        (end, "launcher", exited(LAUNCHER, 143, end, f"worker-terminated {worker.name}")),
        (left, "worker", exited(struck, 143, left, "terminated")),
        (noted, "root", failed(noted, False)),
        (max(left, noted_too), "child", failed(max(left, noted_too), fate == "worker evicted")),
        (max(left, noted_too, removed), "worker", None),
    ]


def shown(changes, pods_until, jobs_until):
    state = {"launcher": LAUNCHER, "worker": WORKERS[0], "root": None, "child": None}
    for second, key, value in sorted(changes, key=lambda change: change[0]):
        if second <= (jobs_until if key in ("root", "child") else pods_until):
            state[key] = value
    return job(
        *filter(None, (state["launcher"], state["worker"])),
        conditions=filter(None, (resumed(1), state["root"])),
        children=[child(*filter(None, [state["child"]]))],
        pods={"launcher": 1, "worker": 1},
    )


FATES = {
    "success": None,
    "bug": Cause.PROGRAM,
    "launcher evicted": Cause.DISRUPTION,
    "worker evicted": Cause.DISRUPTION,
    "worker deleted": Cause.DISRUPTION,
}


@seeded
@given(st.sampled_from(sorted(FATES)), st.data())
def test_the_verdict_is_right_whatever_lags_and_whenever_the_supervisor_crashes(fate, data):
    """The two watches lag independently. A bad end is confirmed by reading, as the runner does."""
    changes = history(data.draw, fate)
    now = pods_until = jobs_until = 49
    seen = shown(changes, now, now)
    while True:
        now += data.draw(st.sampled_from([1, 1, 2, 30]))
        if data.draw(st.booleans(), "crash"):
            pods_until = jobs_until = now
            seen = shown(changes, now, now)
        else:
            pods_until, jobs_until = (
                data.draw(st.integers(max(t, now - 40), now)) for t in (pods_until, jobs_until)
            )
            seen = shown(changes, pods_until, jobs_until).with_deleted_from(seen, T0 + now)
        verdict = assess(seen, T0 + now)
        if verdict.cause:
            verdict = assess(shown(changes, now, now).with_deleted_from(seen, T0 + now), T0 + now)
        if verdict.state.terminal:
            break
        assert now < 200
    assert verdict.cause is FATES[fate]


@seeded
@given(st.lists(st.integers(10, 99), min_size=1, max_size=4), st.data())
def test_crashes_change_neither_the_timeline_nor_the_time_run(stretches, data):
    """A queue suspends the job after each stretch but the last. Progress is saved at each change of state."""
    views, now = [], 0
    for stretch in stretches:
        pods = [running(pod.role, pod.index, now + 5, now) for pod in (LAUNCHER, *WORKERS)]
        active = {"conditions": [resumed(now)], "backend": "kubeflow"}
        views += [(now, job(**active)), (now + 6, job(*pods, **active)), (now + 9, job(*pods, **active))]
        now += 5 + stretch
        views.append((now + 1, job(conditions=[holds("Suspended", now)], root={"suspended": True})))
        ended = (now + 1, job(exited(pods[0], 0, now), *pods[1:], **active))
        now += 1000
    views[-1] = ended

    def watched(crashes):
        tracker = saved = state = None
        for second, view in views:
            snapshot = replace(view, root=replace(view.root, progress=saved))
            if tracker is None or crashes():
                tracker = StatusTracker(snapshot)
            verdict = assess(snapshot, T0 + second, Timers(tracker.banked_seconds))
            tracker.note(snapshot, verdict, T0 + second)
            status = tracker.status(snapshot, verdict, T0 + second)
            if verdict.state is not state:
                saved, state = tracker.progress(status, "", {}, None).model_dump_json(), verdict.state
        return status

    status = watched(lambda: data.draw(st.booleans()))
    assert status == watched(lambda: False)
    assert (status.state, status.run_seconds) == (State.SUCCEEDED, sum(stretches))
