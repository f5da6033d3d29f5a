"""prepare.sh in a folder that stands for a pod: which modules a program finds, and where it starts."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from airflow_mpi_provider.job.agent_files import SCRIPTS, agent_archive
from airflow_mpi_provider.job.script_settings import settings_text, setup_settings
from airflow_mpi_provider.runner.parsing.parse import parse_job
from sandbox import wheels
from tests.support.repository import editable_project, wheel, write
from tests.unit.test_probe import INSTALLED

TRAIN = "import os\nprint('ours', os.path.basename(os.getcwd()), os.path.exists('configs/a.yaml'))"
SRC_LAYOUT = {"src/acme/__init__.py": "", "src/acme/train.py": TRAIN, "configs/a.yaml": ""}
OLDER_COPY = {"acme/__init__.py": "", "acme/train.py": "print('older')"}
PYTHON = Path(sys.base_prefix, "bin/python3")
"""The Python outside the tests' virtual environment, in which there is no user site."""
RUN = "python3 -m acme.train"


class Pod:
    def __init__(self, folder):
        self.root = folder / "root"
        self.code = self.root / "code"
        self._user_base = folder / "user"
        self.image = self._user_base / f"lib/python{sysconfig.get_python_version()}/site-packages"
        """The user's site stands for the image's packages, since it too comes after PYTHONPATH."""
        self.home = write(folder / "scripts", SCRIPTS | {"agent.zip": agent_archive()})
        self.run_folder = folder / "run"
        for each in (self.code, self.image, self.run_folder):
            each.mkdir(parents=True)

    def run(self, command, python=PYTHON, variables=None, **params):
        """The command's output, and what else the log would have."""
        job = {"image": "i", "command": command, "code": {"path": str(self.code)}} | params
        spec = parse_job("pytorch", job, self.root)
        settings = setup_settings(spec, str(self.code), starts_in_root=True)
        write(self.home, {"settings.sh": settings_text({**settings, "run": str(self.run_folder)})})
        env = {
            "PATH": f"{Path(python).parent}:{os.defpath}",
            "PYTHONUSERBASE": str(self._user_base),
            "PIP_NO_INDEX": "1",
        }
        if spec.requirements:
            write(self.home, {"requirements.txt": "\n".join(spec.requirements)})
            env["AIRFLOW_MPI_REQUIREMENTS"] = str(self.home / "requirements.txt")
        script = f"am_home={self.home}; . $am_home/prepare.sh; {command}"
        done = subprocess.run(
            ["sh", "-euc", script], cwd=self.root, env=env | (variables or {}), capture_output=True, text=True
        )
        return done.stdout.strip(), done.stderr


@pytest.fixture
def pod(tmp_path):
    return Pod(tmp_path)


@pytest.mark.parametrize(
    ("command", "params", "expected"),
    [
        (RUN, {}, "ours code True"),
        (RUN, {"working_dir": "/app"}, "ours code True"),
        ("sh train.sh", {"working_dir": "/app"}, "ours code True"),
        (f"{RUN} code/configs/a.yaml", {}, "ours root True"),
        (f"{RUN} code/configs/a.yaml", {"working_dir": "/app"}, "ours root False"),
    ],
)
def test_a_src_layout_runs_as_in_its_checkout(pod, command, params, expected):
    write(pod.code, SRC_LAYOUT | {"train.sh": RUN})

    assert pod.run(command, **params) == (expected, "")


def test_a_namespace_package_joins_the_images(pod):
    write(pod.code, {"src/acme/train.py": "import acme.base"})
    write(pod.image, {"acme/base.py": "print('base')"})

    assert pod.run(RUN) == ("base", "")


def test_a_flat_layout_stays_in_the_working_folder(pod):
    write(pod.code, {"acme/train.py": TRAIN, "configs/a.yaml": ""})

    assert pod.run(RUN, working_dir="/app") == ("ours root False", "")


@pytest.mark.parametrize("folder", ["", "src/"])
def test_no_module_is_hidden_and_the_others_are_found(pod, folder):
    hiding = dict.fromkeys(("json.py", "datasets/__init__.py", "test/__init__.py"), "raise SystemExit")
    files = hiding | {"model.py": "print('model')", "logging/run.log": ""}
    write(pod.code, {folder + name: text for name, text in files.items()})
    write(pod.image, {"datasets/__init__.py": "print('library')"})

    out, log = pod.run("python3 -c 'import json, logging, datasets, model'", working_dir="/app")

    assert out.split() == ["library", "model"]
    about_datasets, about_json = log.splitlines()
    assert f"may get the installed {pod.image}/datasets" in about_datasets
    assert "would hide Python's own module json" in about_json


@pytest.mark.parametrize(
    ("files", "remedy"),
    [
        (SRC_LAYOUT, '/code/src/acme. To run yours, install the project with requirements="-e ."'),
        ({"src/acme/train.py": TRAIN}, "give it an __init__.py"),
        ({"acme/train.py": TRAIN}, "give it an __init__.py"),
    ],
)
def test_the_log_names_an_older_copy_in_the_image(pod, files, remedy):
    write(pod.code, files)
    write(pod.image, OLDER_COPY)

    out, log = pod.run(RUN)

    assert out == "older"
    assert remedy in log


def test_the_codes_folder_on_pythonpath_wins_without_a_word(pod):
    write(pod.code, SRC_LAYOUT)
    write(pod.image, OLDER_COPY)

    assert pod.run(RUN, variables={"PYTHONPATH": f"{pod.code}/src"}) == ("ours code True", "")


@pytest.mark.matrix
@pytest.mark.parametrize("folder", ["lib", "."])
def test_an_editable_project_replaces_its_older_copy_and_no_library(pod, folder):
    modules = {"acme/__init__.py": "import datasets", "acme/train.py": "print('ours')", "datasets.py": ""}
    write(pod.code, editable_project(folder))
    write(pod.code / folder, modules)
    write(pod.image, OLDER_COPY | {"datasets.py": "print('library')"})

    out, _ = pod.run(RUN, requirements="-e .", working_dir="/app")

    assert out.split() == ["library", "ours"]


@pytest.mark.matrix
def test_a_project_with_only_a_setup_py_replaces_its_older_copy(pod, build_tools):
    setup = "import setuptools\nsetuptools.setup(name='acme', packages=['acme'], package_dir={'': 'src'})"
    write(pod.code, SRC_LAYOUT | {"setup.py": setup})
    write(pod.image, OLDER_COPY)

    out, log = pod.run(RUN, variables={"PIP_FIND_LINKS": str(build_tools)}, requirements="-e .")

    assert out == "ours code True", log


@pytest.mark.matrix
def test_the_images_python_finds_an_editable_project_and_its_own_sitecustomize(pod):
    write(pod.code, editable_project("lib") | {"lib/acme.py": "print('ours')"})
    write(pod.image, {"sitecustomize.py": "VALUE = 'own'"})

    out, _ = pod.run(f"{PYTHON} -c 'import acme, sitecustomize as s; print(s.VALUE)'", requirements="-e .")

    assert out.split() == ["ours", "own"]


@pytest.mark.matrix
@pytest.mark.parametrize(
    "python", [path for path in INSTALLED if path.parts[-3].startswith("3.")], ids=lambda path: path.parts[-3]
)
def test_every_python_installs_a_fetched_projects_dependencies(pod, python):
    project = '[project]\nname = "acme"\ndependencies = ["extra"]'
    write(pod.code, SRC_LAYOUT | {"pyproject.toml": project})
    wheel(pod.code / "wheels", "extra")
    params = {"requirements": ["-f wheels", "pyproject.toml"], "code": {"git": "https://git.example/a"}}

    out, log = pod.run(f"python3 -c 'import extra' && {RUN}", python, **params)

    assert out == "ours code True"
    assert log.startswith("airflow-mpi: pip installed extra-1.0 in ")
    assert log.count("\n") == 1


@pytest.fixture(scope="module")
def build_tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build_tools")
    wheels.download(("setuptools", "wheel", "hatchling", "editables"), (), folder, "3.11")
    return folder


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("backend", "folder", "requirement"),
    [
        ("setuptools.build_meta", "src/", "-e .[more]"),
        ("setuptools.build_meta", "", "-e .[more]"),
        ("setuptools.build_meta", "src/", ".[more]"),
        ("hatchling.build", "src/", "-e .[more]"),
    ],
)
def test_real_build_tools_replace_the_images_copy(pod, build_tools, backend, folder, requirement):
    project = f"""
        [build-system]
        requires = ["{backend.partition(".")[0]}"]
        build-backend = "{backend}"
        [project]
        name = "acme"
        version = "2.0"
        optional-dependencies = {{more = ["extra"]}}
    """
    package = {f"{folder}acme/__init__.py": "import extra", f"{folder}acme/train.py": "print('ours')"}
    write(pod.code, package | {"pyproject.toml": project})
    write(pod.image, OLDER_COPY)
    wheel(build_tools, "extra")

    out, log = pod.run(
        f"{RUN}; {PYTHON} -m acme.train",
        variables={"PIP_FIND_LINKS": str(build_tools)},
        requirements=requirement,
        working_dir="/app",
    )

    assert out.split() == ["ours", "ours"], log
    assert log.count("\n") == 1
