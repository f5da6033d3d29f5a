"""A repository as it is checked out, under further launchers and users. test_agent.py has the usual case."""

import subprocess

import pytest

from tests.support import training
from tests.support.repository import editable_project, wheel, write

pytestmark = pytest.mark.matrix

FRAMEWORKS = "airflow-mpi-frameworks:dev"
NON_ROOT = "airflow-mpi-nonroot:dev"
"""It has a WORKDIR."""
TRAIN = """
import os
print("sees", open("configs/a.yaml").read(), os.environ.get("WANDB_RUN_ID", "")[32:], end=";\\n")
"""
JOINS = "import torch.distributed as group\ngroup.init_process_group('gloo')\ngroup.barrier()\n"
FILES = {"src/acme/train.py": TRAIN, "configs/a.yaml": "rate", "train.sh": "python3 -m acme.train"}


def assert_both_ranks_ran(run):
    assert run.code == 0, run
    assert "[rank 0] sees rate ;" in run.log
    assert "[rank 1] sees rate -rank1;" in run.log


@pytest.mark.parametrize(
    "params",
    [
        {"image": NON_ROOT},
        {"image": NON_ROOT, "command": "sh train.sh", "transport": "ssh"},
        {"image": NON_ROOT, "command": "ls code && python3 -m acme.train", "transport": "ssh"},
        {"working_dir": "/app"},
        {"image": "airflow-mpi-mpich:dev", "mpi_implementation": "MPICH"},
    ],
    ids=["not-root", "script", "names-the-folder", "working-dir", "mpich"],
)
def test_a_src_layout_runs_under_mpi(run_job, tmp_path, params):
    write(tmp_path / "project", FILES)
    job = {"workers": 2, "code": {"path": "project"}, "command": "python3 -m acme.train"}

    assert_both_ranks_ran(run_job(job | params))


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_an_image_without_python_has_the_links_too(run_job, tmp_path, shell):
    write(tmp_path / "project", {"a b.txt": "one ", ".hidden": "two"})
    job = {
        "image": "airflow-mpi-nopython:dev",
        "code": {"path": "project"},
        "shell": shell,
        "setup": "set -fu",
    }

    assert "one two" in run_job(job | {"command": "cat 'a b.txt' .hidden; echo"}).log


@pytest.mark.kind("pytorch")
def test_torchrun_finds_an_editable_project(run_job, tmp_path):
    files = {"lib/acme/train.py": JOINS + TRAIN, "configs/a.yaml": "rate"}
    write(tmp_path / "project", files | editable_project("lib"))
    job = {
        "kind": "pytorch",
        "image": training.IMAGE,
        "slots_per_worker": 2,
        "pod": {"security_context": {"runAsUser": 54321}},
        "code": {"path": "project"},
        "requirements": "pyproject.toml",
        "command": "torchrun -m acme.train",
    }

    run = run_job(job)

    assert_both_ranks_ran(run)
    assert "pip installed acme-2.0 in " in run.log


def test_a_requirements_file_is_found_in_a_git_repository(run_job, tmp_path):
    lines = {"needs/train.txt": "--no-index -f ../wheels\r\n-r base.txt\r\n", "needs/base.txt": "extra"}
    project = write(tmp_path / "project", FILES | lines | {"src/acme/__init__.py": "import extra"})
    wheel(project / "wheels", "extra")
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm First"
    subprocess.run(commit, shell=True, cwd=project, check=True)
    job = {
        "image": "airflow-mpi-nossh:dev",
        "workers": 2,
        "code": {"git": "file:///repository", "image": FRAMEWORKS},
        "mounts": {"/repository": {"host_path": str(project)}},
        "command": "python3 -m acme.train",
    }

    assert_both_ranks_ran(run_job(job | {"requirements": "needs/train.txt"}))
    failure = run_job(job | {"requirements": "absent.txt"}).value["failure"]
    assert "there is no file at absent.txt in /code" in failure["summary"]
