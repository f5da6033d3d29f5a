"""Which W&B run a rank gets, and the manual's recipe for MLflow."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_mpi_provider.job.agent_files import SCRIPTS
from airflow_mpi_provider.job.script_settings import settings_text, setup_settings
from airflow_mpi_provider.runner.parsing.parse import parse_job
from sandbox.layout import CHECKOUT
from tests.support.repository import write
from tests.unit.test_prepare import Pod
from tests.unit.test_probe import Rank

ID = "0123456789abcdef" * 2
OURS = {"WANDB_RUN_ID": ID, "WANDB_RESUME": "allow"}
MARKED = OURS | {"AIRFLOW_MPI_WANDB_RUN": ID}
SHOWS = "import os\nprint(os.getenv('WANDB_RUN_ID'), os.getenv('WANDB_RESUME'))"


@pytest.fixture
def after_setup(tmp_path):
    """The W&B variables that a pod's ranks inherit, and what the log says."""

    def run(variables, kind="pytorch", **params):
        spec = parse_job(kind, {"image": "i", "command": "true"} | params, Path())
        settings = {**setup_settings(spec, "/code", starts_in_root=True), "run": str(tmp_path)}
        write(tmp_path, SCRIPTS | {"settings.sh": settings_text(settings), "python": sys.executable})
        script = f"am_home={tmp_path}; . $am_home/common.sh; . $am_home/trackers.sh; env"
        env = {"AIRFLOW_MPI_TRAINING_ID": ID} | variables
        done = subprocess.run(["/bin/sh", "-c", script], env=env, capture_output=True, text=True, check=True)
        return dict(re.findall(r"(?m)^(WANDB_\w+)=(.*)", done.stdout)), done.stderr

    return run


@pytest.mark.parametrize("kind", ["pytorch", "mpi"])
def test_the_run_is_named_after_the_training(after_setup, kind):
    assert after_setup({"WANDB_PROJECT": "a"}, kind) == (OURS | {"WANDB_PROJECT": "a"}, "")


@pytest.mark.parametrize(
    "name", ["RUN_ID", "RESUME", "RESUME_FROM", "FORK_FROM", "SWEEP_ID", "REINIT", "LAUNCH"]
)
def test_a_users_choice_stands(after_setup, name):
    assert after_setup({f"WANDB_{name}": "own"}) == ({f"WANDB_{name}": "own"}, "")


def test_an_empty_id_turns_it_off(after_setup):
    assert after_setup({"WANDB_RUN_ID": ""}) == ({}, "")


@pytest.mark.parametrize(
    "params",
    [
        {"inspect_ranks": False},
        {"kind": "mxnet"},
        {"kind": "mpi", "command": None, "launcher": {"command": "mpirun python train.py"}},
        {"kind": "mpi", "worker": {"env_vars": {"WANDB_FORK_FROM": "a?_step=1"}}},
    ],
    ids=str,
)
def test_nothing_is_set_where_ranks_could_share_a_run_or_inherit_ours(after_setup, params):
    assert after_setup({}, **params) == ({}, "")


@pytest.mark.parametrize(
    "call",
    [
        "init(fork_from=a)",
        "init(resume_from=a)",
        "init(reinit='create_new')",
        "init(resume='never')",
        "agent(a)",
    ],
)
def test_a_program_that_manages_its_runs_is_left_alone(after_setup, call):
    variables, log = after_setup({}, files={"/train.py": {"text": f"wandb.{call}"}})

    assert variables == {}
    assert "since /train.py seems to manage its W&B runs itself" in log


def test_a_pod_looks_for_such_a_program_in_the_code(tmp_path):
    pod = Pod(tmp_path)
    write(pod.image, {"wandb.py": ""})
    write(pod.code, {"a.py": "wandb.init(); load(args.resume_from)", "src/b.py": "wandb.init(fork_from=a)"})

    assert pod.run(f"cat {pod.run_folder}/own-runs") == (f"{pod.code}/src/b.py", "")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANK": "0"}, f"{ID} allow"),
        ({"RANK": "3"}, f"{ID}-rank3 allow"),
        ({"OMPI_COMM_WORLD_RANK": "2"}, f"{ID}-rank2 allow"),
        ({"PMI_RANK": "1"}, f"{ID}-rank1 allow"),
        ({"RANK": "0", "WANDB_RUN_ID": f"{ID}-rank1"}, f"{ID} allow"),
        ({"RANK": "0", "NODE_RANK": "0", "PET_NODE_RANK": "0", "LOCAL_RANK": "1"}, f"{ID}-pod0-rank1 allow"),
        ({"RANK": "0", "NODE_RANK": "1", "GROUP_WORLD_SIZE": "1"}, f"{ID}-pod1-rank0 allow"),
        ({"RANK": "3", "WANDB_RUN_ID": "own"}, "own allow"),
        ({"RANK": "3", "WANDB_RUN_ID": f"{ID}-eval"}, f"{ID}-eval allow"),
        ({"RANK": "3", "AIRFLOW_MPI_WANDB_RUN": ""}, f"{ID} allow"),
        ({"RANK": "3", "WANDB_FORK_FROM": "a?_step=1"}, "None None"),
    ],
    ids=lambda value: " ".join(value).replace(ID, "") if isinstance(value, dict) else "",
)
def test_each_rank_has_a_run_of_its_own(tmp_path, variables, expected):
    assert Rank(tmp_path).run(sys.executable, SHOWS, **(MARKED | variables)) == (f"{expected}\n", 0)


@pytest.mark.matrix
def test_the_recipe_keeps_a_training_in_one_mlflow_run(tmp_path):
    packages = tmp_path / "packages"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", f"--target={packages}"]
    subprocess.run([*install, "mlflow-skinny==3.19.0"], check=True)
    recipe = re.findall(r"```py\n(.*?)```", (CHECKOUT / "docs/trackers.md").read_text(), re.DOTALL)[-1]
    program = f"{recipe}\nwith mlflow.start_run(training_run('nightly')) as run:\n    print(run.info.run_id)"
    env = os.environ | {
        "PYTHONPATH": str(packages),
        "MLFLOW_TRACKING_URI": (tmp_path / "runs").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }

    first, restarted, other = (
        subprocess.check_output([sys.executable, "-c", program], env=env | {"AIRFLOW_MPI_TRAINING_ID": each})
        for each in (ID, ID, ID[::-1])
    )

    assert first == restarted != other
