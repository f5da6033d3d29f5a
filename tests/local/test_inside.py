"""A local job seen from inside: `top`, its usage, and the limits on its metrics and its GPUs."""

import os
import pty
import re
import select
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.kube import wait_for
from tests.support.matrix import usually
from tests.support.nvidia_smi import Gpus

MIB = 2**20
RANK = 'rank = int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])'
# Rank 1 holds memory that its forked children share, and keeps a core busy.
WORKS = f"""
import os, sys, time
{RANK}
def crunch():
    while not os.path.exists(sys.argv[1]): sum(range(100_000))
def rest():
    while not os.path.exists(sys.argv[1]): time.sleep(0.2)
if rank == 1:
    held = b"x" * 200 * 2**20
    for _ in range(3):
        if not os.fork():
            rest()
            os._exit(0)
print("ready")
crunch() if rank == 1 else rest()
print("cpu", time.process_time())
"""
SAVES = f"""
import os, signal, sys, time
{RANK}
def save(*_):
    time.sleep(0.5)
    print("saved")
    sys.exit()
signal.signal(signal.SIGTERM, save)
ready = os.environ["READY"]
if rank == 0:
    open(ready, "w").close()
if rank == 1:
    while not os.path.exists(ready): time.sleep(0.1)
    print(sys.argv[1])
time.sleep(float(sys.argv[2]))
"""


def python(program, *arguments, **params):
    files = {"/app/train.py": {"text": program}}
    return {
        "workers": 2,
        "files": files,
        "command": ["python", "/app/train.py", *map(str, arguments)],
    } | params


def name_of(running):
    running.wait_for_log(": Running")
    return re.search(r"Job (\S+): Running", running.log)[1]


@pytest.mark.parametrize("kind", usually(["mpi"], ["mpi", "pytorch"]))
def test_top_shows_each_rank_and_the_result_has_the_usage(start_job, cli, tmp_path, kind):
    job = python(WORKS, tmp_path / "stop", kind=kind, workers=3, resources_per_worker={"memory": "8Gi"})
    running = start_job(job, "local")
    name = name_of(running)

    def sample():
        ranks = cli("top", name, "--json").value["ranks"]
        return [rank["line"] for rank in ranks] == [f"train.py:{each}" for each in places] and ranks

    places = ["7 in rest", "5 in crunch", "7 in rest"]
    resting, busy, _ = wait_for(sample, "each rank's line")
    table = cli("top", name).out
    (tmp_path / "stop").touch()
    finished = running.wait()

    assert (busy["rank"], busy["steps"]) == (1, 0)
    assert busy["stack"][-1].endswith("train.py, line 15, in <module>")
    assert busy["cpus"] > resting["cpus"]
    assert 200 * MIB < busy["memory_bytes"] < 260 * MIB
    assert resting["memory_bytes"] < 40 * MIB
    assert "Ranks 0, 2, at train.py:7 in rest:" in table
    assert "sum(range" not in table, "a line of `files` may hold a secret"
    usage = finished.value["usage"]
    own_seconds = sum(map(float, re.findall(r"cpu (\S+)", finished.log)))
    assert own_seconds - 0.1 < usage["cpu_seconds"] < own_seconds + 2
    assert 200 * MIB < usage["peak_memory_bytes"] < 280 * MIB
    assert (usage["gpu_utilization"], finished.value["stragglers"]) == (None, [])
    assert finished.log.count("used a small part of what it asked for: at most") == 1


def test_top_is_live_on_a_terminal_shows_a_rank_that_is_not_python_and_ends_with_the_job(start_job, tmp_path):
    running = start_job(
        {"workers": 2, "command": f"until [ -e {tmp_path}/stop ]; do sleep 0.1; done"}, "local"
    )
    ours, theirs = pty.openpty()
    program = Path(sys.executable).with_name("airflow-mpi")
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
    top = subprocess.Popen([program, "top", name_of(running)], stdout=theirs, env=variables)
    screen = bytearray()

    def shows(pattern, count=1):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return len(re.findall(pattern, screen.decode(errors="replace"))) >= count

    try:
        wait_for(lambda: shows(r"\n +1 +\S+ +\S+ +\d+% +\d+Mi", count=2), "two tables with rank 1")
        (tmp_path / "stop").touch()
        assert running.wait().code == 0
        assert top.wait(30) == 0
        assert shows(": ended")
    finally:
        top.kill()
        os.close(ours)
        os.close(theirs)


NAN = ('::metric::{"loss": nan}', {}, "loss was NaN")
SPIKE = ("loss 3\nloss 250\nloss 2", {"metric_patterns": {"loss": r"^loss (\S+)"}}, "loss was 250, above")


@pytest.mark.parametrize(("kind", "printed", "params", "finding"), [("mpi", *NAN), ("pytorch", *SPIKE)])
def test_a_metric_past_its_limit_stops_the_job_for_good_and_the_ranks_save(
    run_job, tmp_path, kind, printed, params, finding
):
    limits = {"metric_limits": {"loss": {"max": 100}}, "restart_on": [1, 143, "stall"]}
    variables = {"READY": str(tmp_path / "ready")}
    finished = run_job(
        python(SAVES, printed, 600, kind=kind, env_vars=variables, **limits, **params), "local"
    )

    failure = finished.value["failure"]
    assert (finished.code, failure["cause"], failure["rank"], finished.value["restarts"]) == (
        1,
        "metric",
        1,
        0,
    )
    assert finding in failure["summary"]
    assert finished.log.count("] saved") == 2


def test_a_broken_limit_in_the_last_line_is_no_success(run_job):
    job = {
        "workers": 2,
        "command": ["echo", '::metric::{"loss": 1e9}'],
        "metric_limits": {"loss": {"max": 1}},
    }
    assert run_job(job, "local").value["failure"]["cause"] == "metric"


def test_a_limit_on_a_metric_that_never_came_is_pointed_out(run_job):
    limits = {"loss": {"max": 1}, "los": {}}
    finished = run_job({"command": ["echo", '::metric::{"loss": 1}'], "metric_limits": limits}, "local")
    assert finished.code == 0
    assert "metric_limits names los, which the job never reported" in finished.log


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    stand_in = Gpus(tmp_path / "gpus")
    for name, value in stand_in.environment(path=os.environ["PATH"]).items():
        monkeypatch.setenv(name, value)
    return stand_in


def on_gpus(gpus, seconds):
    variables = {"NVIDIA_SMI_STATE": str(gpus.folder), "READY": str(gpus.folder.with_name("ready"))}
    return python(SAVES, "started", seconds, env_vars=variables, time_limits={"idle": 3})


def test_the_idle_limit_waits_until_the_last_gpu_has_stopped_working(start_job, cli, gpus):
    gpus.set({"utilization.gpu": 80, "memory.used": 1024}, gpu=1)
    running = start_job(on_gpus(gpus, 600), "local")
    name = name_of(running)
    wait_for(lambda: len(gpus.calls()) >= 7, "readings over more than the limit")
    ranks = cli("top", name, "--json").value["ranks"]
    gpus.set()
    finished = running.wait()

    assert [(rank["gpu_utilization"], rank["gpu_memory_bytes"]) for rank in ranks] == [
        (0, 0),
        (80, 1024 * MIB),
    ]
    failure = finished.value["failure"]
    assert (finished.code, failure["cause"]) == (1, "idle-timeout"), finished
    assert "idle for 3 s (time_limits.idle); ranks 0-1 spent the time at train.py:15" in failure["summary"]
    assert finished.log.count("] saved") == 2
    assert 10 < finished.value["usage"]["gpu_utilization"] < 40
    assert finished.value["usage"]["peak_gpu_memory_bytes"] == 1024 * MIB


UNREADABLE = {
    "MIG": {"values": {"utilization.gpu": "[N/A]"}, "gpu": 1},
    "an old driver": {"unknown": ["utilization.gpu"]},
    "a lost GPU": {"lost": [0]},
    "no GPU": {"count": 0},
}


@pytest.mark.parametrize("case", usually(["MIG"], UNREADABLE))
def test_the_idle_limit_says_so_and_never_fires_where_gpu_use_cannot_be_read(run_job, gpus, case):
    gpus.set(**UNREADABLE[case])
    finished = run_job(on_gpus(gpus, 7), "local")
    assert finished.code == 0, finished
    assert finished.log.count("time_limits.idle cannot stop this job") == 1


def test_the_usage_is_summed_over_restarts(run_job):
    program = """
import os, time
while time.process_time() < 1: pass
exit(3 if os.environ["AIRFLOW_MPI_RESTART"] == "0" else 0)
"""
    finished = run_job(python(program, kind="pytorch", workers=1, restart_on=[3]), "local")
    assert finished.value["restarts"] == 1, finished
    assert 2 <= finished.value["usage"]["cpu_seconds"] < 3
