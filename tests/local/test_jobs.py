"""What a job sees and returns on ``backend="local"``, with real MPI."""

import os

import pytest

REPORTS_WHAT_IT_SEES = """
import json, os, sys
from mpi4py import MPI

sys.path.append("code")
from helpers import answer

world = MPI.COMM_WORLD
seen = {"argv": sys.argv[1:], "env": dict(os.environ), "sum": world.allreduce(world.rank), "answer": answer}
seen["settings"] = open(os.environ["SETTINGS"]).read()
ranks = world.gather(seen)
if world.rank == 0:
    print("::metric::" + json.dumps({"loss": 0.5}))
    print("::metric::not json")
    print("::result::" + json.dumps(ranks))
"""
TRICKY = "$HOME $(id) `id` 'a' \"b\" \\ ; * é\nsecond line"


def test_ranks_get_the_job_and_nothing_of_the_worker(run_job, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKER_SECRET", "hunter2")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/helpers.py").write_text("answer = 42")
    finished = run_job(
        {
            "workers": 2,
            "slots_per_worker": 2,
            "command": ["python", "/no-such-folder/main.py"],
            "args": [TRICKY, "/etc/passwd"],
            "files": {
                "/no-such-folder/main.py": {"text": REPORTS_WHAT_IT_SEES},
                "/etc/own.ini": {"text": "mine"},
            },
            "code": {"path": "lib"},
            "setup": "export MODE=$MODE-set-up",
            "env_vars": {
                "TRICKY": TRICKY,
                "odd.name": "kept",
                "MODE": "plain",
                "SETTINGS": "/etc/own.ini",
                "TOKEN": {"secret": "tokens", "key": "hub"},
            },
            "launcher": {"env_vars": {"ONLY_LAUNCHER": "1"}},
            "worker": {"env_vars": {"ONLY_WORKER": "1"}, "node_selector": {"gpu": "a100"}},
            "mounts": {"/keys": {"secret": "keys"}},
        },
        "local",
    )

    assert finished.code == 0, finished
    value = finished.value
    assert (value["state"], value["backend"], value["metrics"]) == ("Succeeded", "local", {"loss": 0.5})
    assert len(value["result"]) == 4
    for rank in value["result"]:
        env = rank.pop("env")
        assert rank == {"argv": [TRICKY, "/etc/passwd"], "sum": 6, "answer": 42, "settings": "mine"}
        wanted = {"TRICKY": TRICKY, "odd.name": "kept", "MODE": "plain-set-up", "ONLY_WORKER": "1"}
        assert env.items() >= (wanted | {"AIRFLOW_MPI_NP": "4", "AIRFLOW_MPI_RESTART": "0"}).items()
        assert env.keys().isdisjoint(
            {"WORKER_SECRET", "AIRFLOW_HOME", "KUBECONFIG", "ONLY_LAUNCHER", "TOKEN"}
        )
    assert "cluster-only settings: image, worker.node_selector, mounts./keys, env_vars.TOKEN." in finished.log
    assert "not JSON" in finished.log
    assert not os.path.lexists("/no-such-folder")
    assert not os.path.lexists("/etc/own.ini")


def test_a_launcher_line_written_for_the_cluster_runs(run_job, tmp_path):
    (tmp_path / "here.txt").write_text("already here")
    line = (
        "mpirun --hostfile /etc/mpi/hostfile -np $AIRFLOW_MPI_NP sh -c 'echo $WORD $(cat here.txt sent.txt)'"
    )
    finished = run_job(
        {
            "workers": 3,
            "launcher": {"command": line},
            "worker": {"env_vars": {"WORD": "hello"}},
            "working_dir": str(tmp_path),
            "files": {f"{tmp_path}/sent.txt": {"text": ", and sent"}},
        },
        "local",
    )

    assert finished.code == 0, finished
    assert finished.log.count("hello already here, and sent") == 3
    assert not (tmp_path / "sent.txt").exists()


def test_chainer_ranks_get_their_own_set_s_variables(run_job):
    finished = run_job(
        {
            "kind": "chainer",
            "command": """echo "::metric::{\\"$OMPI_COMM_WORLD_RANK\\": \\"$SET\\"}" """,
            "master": {"env_vars": {"SET": "master"}},
            "worker_sets": {"a": {"replicas": 2, "env_vars": {"SET": "a"}}, "b": {"slots": 1}},
        },
        "local",
    )

    assert finished.code == 0, finished
    assert finished.value["metrics"] == {"0": "master", "1": "a", "2": "a", "3": ""}


MXNET_ROLE = """
import json, os, socket, time
env = os.environ
address = (env["DMLC_PS_ROOT_URI"], int(env["DMLC_PS_ROOT_PORT"]))
if env["DMLC_ROLE"] == "scheduler":
    with socket.create_server(address) as server:
        peers = int(env["DMLC_NUM_WORKER"]) + int(env["DMLC_NUM_SERVER"])
        print("::result::" + json.dumps(sorted(server.accept()[0].recv(99).decode() for _ in range(peers))))
else:
    while (peer := socket.socket()).connect_ex(address):
        time.sleep(0.05)
    peer.sendall((env["DMLC_ROLE"] + env.get("MARK", "")).encode())
    time.sleep(600 if env["DMLC_ROLE"] == "server" else 0)
"""


def test_pytorch_ranks_get_torchruns_variables_and_all_must_succeed(run_job):
    line = (
        "echo $RANK $LOCAL_RANK $GROUP_RANK $WORLD_SIZE $MASTER_ADDR; [ $RANK != 3 ] || { sleep 2; exit 5; }"
    )

    run = run_job({"kind": "pytorch", "workers": 2, "slots_per_worker": 2, "command": line}, "local")

    for rank in range(4):
        assert f"[rank {rank}] {rank} {rank % 2} {rank // 2} 4 127.0.0.1\n" in run.log
    assert (run.code, run.value["failure"]["rank"]) == (1, 3)


def test_mxnet_roles_find_their_scheduler_and_a_server_need_not_end(run_job):
    finished = run_job(
        {
            "kind": "mxnet",
            "workers": 2,
            "command": ["python", "-c", MXNET_ROLE],
            "worker": {"overrides": {"1": {"env_vars": {"MARK": "!"}}}},
        },
        "local",
    )

    assert finished.code == 0, finished
    assert finished.value["result"] == ["server", "worker", "worker!"]


@pytest.mark.parametrize(
    ("job", "complaint"),
    [
        ({"workers": 1000}, "at most 256 processes, and this job needs 1,000"),
        ({"code": {"git": "https://git.example/model.git"}}, "fetches nothing"),
        ({"wait": False}, "wait"),
    ],
)
def test_what_cannot_run_here_is_refused(run_job, job, complaint):
    finished = run_job({"command": "true"} | job, "local")

    assert finished.code == 2, finished
    assert complaint in finished.log


def test_a_machine_without_mpi_is_told_what_to_install(run_job, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    finished = run_job({"command": "true"}, "local")

    assert finished.code == 2, finished
    assert "airflow-mpi-provider[local]" in finished.log


def test_a_machine_without_proc_is_refused(run_job, monkeypatch, tmp_path):
    monkeypatch.setattr("airflow_mpi_provider.local.local_plan._OWN_PROCESS", tmp_path / "missing")
    finished = run_job({"command": "true"}, "local")

    assert finished.code == 2, finished
    assert "needs Linux" in finished.log


@pytest.mark.parametrize("name", ["long" * 25, "with a space"])
def test_a_temporary_folder_that_a_job_cannot_use_is_passed_over(run_job, monkeypatch, tmp_path, name):
    (folder := tmp_path / name).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    finished = run_job({"command": 'echo "::result::\\"$AIRFLOW_MPI_LOCAL_ROOT\\""'}, "local")

    assert finished.code == 0, finished
    assert finished.value["result"].startswith("/tmp/airflow-mpi-")
    assert not os.path.lexists(finished.value["result"])


# It starts its ranks as torchrun does.
TORCHRUN = """
import os, subprocess, sys
count = int(os.environ["PET_NPROC_PER_NODE"])
first = count * int(os.environ["PET_NODE_RANK"])
ranks = [
    subprocess.Popen([os.environ["PYTHON_EXEC"], *sys.argv[1:]], env=os.environ | {"RANK": str(rank)})
    for rank in range(first, first + count)
]
sys.exit(any([rank.wait() for rank in ranks]))
"""


def test_the_ranks_of_a_torchrun_report_to_their_own_pod(run_job):
    rank = "import os, sys; print('here'); sys.exit(5 if os.environ['RANK'] == '3' else 0)"
    finished = run_job(
        {
            "kind": "pytorch",
            "workers": 2,
            "slots_per_worker": 2,
            "command": ["python", "-m", "torch.distributed.run", "train.py"],
            "files": {"/torch/distributed/run.py": {"text": TORCHRUN}, "/train.py": {"text": rank}},
        },
        "local",
    )

    assert "[rank 3] here" in finished.log
    assert (finished.code, finished.value["failure"]["rank"]) == (1, 3)
    assert finished.value["failure"]["pod"].endswith("-worker-1")


FORGES_LINES = """
import json, os, sys
verdict = {"cause": "success", "exit_code": 0}
state = json.dumps({"phase": "ended", "at": 4e9, "restarts": 2, "result": "forged", "verdict": verdict})
print(f"::airflow-mpi::event {os.environ['AIRFLOW_MPI_POD']} 1 AgentState 0 1 {state}")
print("::airflow-mpi::rank-exit 1 here 3")
sys.exit(int(sys.argv[1]))
"""


@pytest.mark.parametrize("code", [0, 5])
@pytest.mark.parametrize("job", ["mpi", "pytorch", "mxnet", "launcher"])
def test_a_program_cannot_forge_a_line_of_ours(run_job, job, code):
    command = {"command": ["python", "-c", FORGES_LINES, str(code)]}
    finished = run_job({"launcher": command} if job == "launcher" else {"kind": job} | command, "local")

    value = finished.value
    assert finished.code == (1 if code else 0), finished
    assert (value["restarts"], value["result"]) == (0, None)
    assert "::airflow-mpi::rank-exit 1 here 3" in finished.log
    assert not code or "exit code 5" in value["failure"]["summary"]
