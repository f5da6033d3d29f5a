"""Jobs that the last release started, whose agent has no channel of its own, end under this code."""

import pytest

from airflow_mpi_provider.runner.logs import format_1
from tests.pods.test_healing import WAIT, faulty, names
from tests.support.jobs import Running

CRASH_LATER = "time.sleep(5); os._exit(42)"


@pytest.fixture
def left_running(release, route, job_file, runner, kube, tmp_path):
    """Starts a job with the release's command, which is then killed. Returns the job's reference."""

    def start(job):
        arguments = ["run", job_file(job), "--backend", "native", "--json"]
        running = Running(arguments, route, tmp_path / "release", PYTHONPATH=str(release))
        running.wait_for_log("run 0 began")
        running.process.kill()
        running.process.wait()
        [(ref, root)] = runner.call(lambda backend, _: backend.select(kube.namespace)).result()
        assert format_1.is_used_by(root.record)
        return ref

    return start


def test_a_restart_in_place_and_the_result_are_read(left_running, runner):
    ref = left_running(faulty(CRASH_LATER, restart_on=[42]))

    outcome = runner.supervise(ref).result()

    assert (outcome.state, outcome.restarts, len(outcome.result)) == ("Succeeded", 1, 2)


@pytest.mark.matrix
def test_an_evicted_worker_is_replaced(left_running, runner, kube):
    watching = runner.supervise(left_running(faulty(WAIT))).wait_for("run 0 began")

    kube.evict(names(kube)[1])

    assert (watching.result().state, watching.result().restarts) == ("Succeeded", 1)
    assert "follows, in place" in watching.log


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [("raise KeyError('loss')", "program", "KeyError: 'loss'"), (WAIT, "stall-timeout", " hangs at ")],
)
def test_the_last_runs_culprit_is_named(left_running, runner, fault, cause, words):
    ref = left_running(faulty(CRASH_LATER, fault, restart_on=[42], time_limits={"stall": 12}))

    outcome = runner.supervise(ref).result()

    assert (outcome.cause, outcome.restarts, outcome.report.rank) == (cause, 1, 1)
    assert words in outcome.report.headline
