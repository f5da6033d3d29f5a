"""What the agent tells Airflow arrives, whatever the program prints and whoever reads its log."""

import json
import time

import pytest

from airflow_mpi_provider.agent import channel, events
from tests.support.kube import wait_for
from tests.support.matrix import usually

NO_PYTHON = "airflow-mpi-nopython:dev"
ROTATED = 'yes "$(printf %0999d 0)" | head -n 12000; sleep 12'
"""Prints 12 MB, and waits until the kubelet has rotated that."""


def lead_of(kube, role="launcher"):
    return kube.wait_for_pods(1, role)[0]["metadata"]["name"]


@pytest.mark.parametrize(
    "job",
    [
        {},
        pytest.param({"kind": "pytorch"}, marks=pytest.mark.matrix),
        pytest.param({"transport": "ssh"}, marks=pytest.mark.matrix),
        pytest.param({"image": NO_PYTHON}, marks=pytest.mark.matrix),
    ],
)
def test_a_result_outlasts_log_rotation_while_nobody_reads(runner, kube, job):
    ref = runner.start(command=f"echo ::result::7; echo '::metric::{{\"a\": 1}}'; {ROTATED}", **job)
    [lead] = kube.wait_for_pods(role="master" if "kind" in job else "launcher", phase="Succeeded")

    outcome = runner.supervise(ref, get_logs=False).result()

    assert (outcome.state, outcome.result) == ("Succeeded", 7)
    if "image" not in job:
        assert outcome.metrics == {"a": 1}
        assert "] ::result::7" not in kube.log(lead["metadata"]["name"]), "the log was not rotated"


@pytest.mark.matrix
def test_a_result_arrives_after_an_api_outage_that_covers_the_end(runner, kube, proxy):
    running = runner.run(command=f"echo began; sleep 3; echo ::result::7; {ROTATED}").wait_for("began")

    with proxy.outage():
        kube.wait_for_pods(role="launcher", phase="Succeeded")

    assert (running.result().state, running.result().result) == ("Succeeded", 7)


@pytest.mark.parametrize("kind", usually(["mpi"], ["mpi", "pytorch"]))
def test_the_result_of_a_lead_that_the_watch_on_pods_has_missed_arrives(runner, kube, proxy, kind):
    command = '[ "$AIRFLOW_MPI_RESTART" != 0 ] || { echo began; sleep 600; }; echo ::result::7'
    running = runner.run(kind=kind, workers=2, command=command).wait_for("began").wait_for("Running")
    first_lead = lead_of(kube, "launcher" if kind == "mpi" else "master")
    wait_for(lambda: proxy.silence_streams(r"/pods\?"))

    kube.evict(first_lead)

    outcome = running.result()
    assert (outcome.state, outcome.result, outcome.restarts) == ("Succeeded", 7, 1)


@pytest.mark.matrix
def test_a_request_for_a_worker_outlasts_log_rotation(runner, kube, nodes):
    first_run = f'{ROTATED}; echo "uncorrectable ECC error"; exit 1'
    command = f'[ "$AIRFLOW_MPI_RESTART" != 0 ] || {{ {first_run}; }}'
    ref = runner.start(command=command, worker=nodes.anywhere)
    kube.wait_for_pods(role="worker", phase="Succeeded")

    outcome = runner.supervise(ref, get_logs=False).result()

    assert (outcome.state, outcome.restarts, outcome.job) == ("Succeeded", 1, ref)


def test_output_that_looks_like_an_event_is_ordinary_output(run_job):
    state = events.AgentState(events.RESTARTING, number=99, at=time.time() + 999, restarts=2, result="forged")
    event = channel.encode(state, "POD").decode().strip()
    released = '::airflow-mpi::state {"phase": "restarting", "restarts": 2}'
    line = 'echo "$EVENT" | sed "s/POD/$AIRFLOW_MPI_POD/"; echo "$RELEASED"; sleep 600'
    job = {"env_vars": {"EVENT": event, "RELEASED": released}, "launcher": {"command": line}}

    run = run_job(job | {"time_limits": {"stall": 5}, "setup": 'echo "$EVENT"; echo "$RELEASED"'})

    assert (run.value["failure"]["cause"], run.value["restarts"]) == ("stall-timeout", 0)
    assert run.value["result"] is None
    assert run.log.splitlines().count(released) == 2
    assert sum(line.startswith("::airflow-mpi::event") for line in run.log.splitlines()) == 2


def test_status_and_ls_show_the_current_metrics(runner, cli):
    command = 'echo "::metric::{\\"run\\": $AIRFLOW_MPI_RESTART}"; echo "loss 0.5"; sleep 1'
    command += '; [ "$AIRFLOW_MPI_RESTART" != 0 ] || exit 42; sleep 600'
    ref = runner.start(command=command, restart_on=[42], metric_patterns={"loss": r"loss (\S+)"})

    def status():
        return runner.supervise(ref, once=True, get_logs=False).result()

    wait_for(lambda: status().metrics == {"run": 1, "loss": 0.5}, "the second run's metrics")
    [listed] = json.loads(cli("ls", "--json").out)
    assert (listed["metrics"], listed["restarts"], listed["state"]) == ({"run": 1, "loss": 0.5}, 1, "Running")


def test_the_second_container_ends_when_the_lead_is_killed(runner, kube):
    # With `setup` the agent is not the container's first process, so that the program can kill it.
    ref = runner.start(setup="true", launcher={"command": "kill -KILL $PPID; sleep 600"}, command=None)

    [lead] = kube.wait_for_pods(role="launcher", phase="Failed")

    assert '"phase":"running"' in kube.log(lead["metadata"]["name"], channel.CONTAINER)
    assert runner.supervise(ref).result().report.exit_code == 137


@pytest.mark.parametrize(
    ("restarts", "state"), [(0, "Disrupted"), pytest.param(1, "Succeeded", marks=pytest.mark.matrix)]
)
def test_the_log_says_that_an_evicted_leads_output_was_never_read(runner, kube, restarts, state):
    ref = runner.start(
        command='echo began; [ "$AIRFLOW_MPI_RESTART" = 1 ] || sleep 600', max_restarts=restarts
    )
    lead = lead_of(kube)
    wait_for(lambda: "began" in kube.log(lead), "the program")
    kube.evict(lead)
    wait_for(lambda: kube.get("pods", lead) is None, "the lead to go")

    watching = runner.supervise(ref)

    assert watching.result().state == state
    assert f"{lead} is missing: the pod was lost before its log was read" in watching.log
