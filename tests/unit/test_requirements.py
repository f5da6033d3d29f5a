"""From ``requirements`` as a user gives them to the lines that pip gets in a pod."""

import shutil

import pytest

from airflow_mpi_provider.agent.preparation.pip_input import PipInput, UnusableError
from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.runner.parsing.parse import parse_job
from tests.support.repository import write

LOCAL = {"path": "../repo"}
GIT = {"git": "https://git.example/acme.git"}
BUILD_SYSTEM = '[build-system]\nrequires = ["hatchling"]\n'
PROJECT = '[project]\nname = "acme"\ndependencies = ["numpy>=2", "tqdm; os_name == \'posix\'"]\n'
DEPENDENCIES = ["numpy>=2", "tqdm; os_name == 'posix'"]
REPOSITORY = {
    ".gitignore": "dist/\nprivate.txt\n",
    "pyproject.toml": BUILD_SYSTEM + PROJECT,
    "base.txt": "numpy\n",
    "constraints.txt": "numpy<3\n",
    "private.txt": "secret-package\n",
    "dist/a-1-py3-none-any.whl": "",
    "wheels/b-1-py3-none-any.whl": "",
    "my wheels/c-1-py3-none-any.whl": "",
    "libs/core/setup.py": "",
    "plain/pyproject.toml": PROJECT,
    "requirements/train.txt": "-r common.txt\n-c ../constraints.txt\n-f ../wheels\n-e .\n./d-1.tar.gz\n",
    "requirements/common.txt": b"\xef\xbb\xbf# C:\\\r\ntqdm  # bars\r\n\r\n-r train.txt\r\n",
    "requirements/d-1.tar.gz": "",
    "frozen.txt": "rich==13\r\n".encode("utf-16"),
}


@pytest.fixture
def parse(tmp_path):
    write(tmp_path / "repo", REPOSITORY)
    (tmp_path / "dags").mkdir()

    def parse(requirements, **params):
        job = {"image": "i", "command": "true", "code": LOCAL, "requirements": requirements} | params
        return parse_job("pytorch", job, tmp_path / "dags")

    return parse


@pytest.fixture
def in_pod(tmp_path, monkeypatch):
    """pip's lines for a spec, with constraints marked, in a pod whose ``/`` is shown as such."""
    root = tmp_path / "pod"

    def lines(spec, start="."):
        shutil.copytree(tmp_path / "repo", root / "code")
        monkeypatch.chdir(root / start)
        write(root, {"job.txt": "\n".join(spec.requirements)})
        pip_input = PipInput(str(root / "code"))
        pip_input.add_job_file(str(root / "job.txt"))
        found = [*pip_input.requirements, *(f"constraint {line}" for line in pip_input.constraints)]
        return [line.replace(str(root), "") for line in found]

    return lines


@pytest.mark.parametrize("code", [LOCAL, GIT], ids=["local", "git"])
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("-e .", ["-e /code"]),
        (".", ["/code"]),
        (".[gpu,test]", ["/code[gpu,test]"]),
        (['--editable=".[gpu]"  # ours'], ["-e '/code[gpu]'"]),
        (["-e file:.#egg=acme"], ["-e /code"]),
        ("libs/core", ["/code/libs/core"]),
        (["./code", "-e code/libs/core", "-r code/base.txt"], ["/code", "-e /code/libs/core", "numpy"]),
        ("-r base.txt -c constraints.txt", ["numpy", "constraint numpy<3"]),
        (["-rbase.txt", "--requirement ./base.txt", "rich"], ["numpy", "rich"]),
        ("base.txt", ["numpy"]),
        ("frozen.txt", ["rich==13"]),
        (["--no-index --find-links='my wheels'"], ["--no-index -f '/code/my wheels'"]),
        (["wheels/b-1-py3-none-any.whl --hash=x:1"], ["/code/wheels/b-1-py3-none-any.whl --hash=x:1"]),
        (["./windows.whl ; os_name == 'nt'", "-f absent"], None),
        (["a @ https://h/a.whl", "-e git+https://h/b#egg=b", "-r https://h/r.txt", "${DIR}/c.whl"], None),
        ("pyproject.toml", ["-e /code"]),
        (["pyproject.toml", "rich"], ["-e /code", "rich"]),
        ("plain/pyproject.toml", DEPENDENCIES),
        (
            "requirements/train.txt",
            ["tqdm", "-f /code/wheels", "-e /code", "/code/requirements/d-1.tar.gz", "constraint numpy<3"],
        ),
    ],
    ids=str,
)
def test_paths_lead_into_the_code(parse, in_pod, code, given, expected):
    assert in_pod(parse(given, code=code)) == (expected or given)


def test_a_file_beside_the_dag_comes_first_and_takes_its_own_files_along(parse, in_pod, tmp_path):
    files = {"base.txt": "-r more/a.txt\n-e ../repo/libs/core\n-e .", "more/a.txt": "-c b.txt\nrich"}
    write(tmp_path / "dags", files | {"more/b.txt": "rich<14 \\"})

    assert in_pod(parse("base.txt")) == ["rich", "-e /code/libs/core", "-e /code", "constraint rich<14"]


def test_a_project_that_is_not_sent_gives_its_dependencies(parse):
    assert list(parse("../repo/pyproject.toml", code=None).requirements) == DEPENDENCIES


def test_a_folder_that_setup_has_entered_comes_first(parse, in_pod):
    assert in_pod(parse(["-e ."], setup="cd code/libs/core"), "code/libs/core") == ["-e /code/libs/core"]


@pytest.mark.parametrize(
    "params",
    [
        {"setup": "python -m build"},
        {"working_dir": "/app"},
        {"mounts": {"/dist": {"pvc": "wheels"}}},
        {"code": None},
    ],
    ids=str,
)
def test_a_path_that_a_pod_may_have_from_elsewhere_is_accepted(parse, params):
    assert parse(["dist/new.whl"], **params).requirements == ("dist/new.whl",)


def test_the_digest_has_a_files_lines_as_they_are_written(parse, tmp_path):
    write(tmp_path / "repo", {"requirements/old.txt": "-f ../wheels\na==1 \\\n --hash=x:1\n-r code/base.txt"})
    as_released = ["-f ../wheels", "a==1   --hash=x:1", "-r code/base.txt"]

    assert parse("../repo/requirements/old.txt").digest() == parse(as_released).digest()


@pytest.mark.parametrize(
    ("given", "params", "message"),
    [
        ("absent.txt", {}, r"no file at \S+/dags/absent.txt or \S+/repo/absent.txt"),
        ("numpy", {"code": GIT}, "give a path, or a list"),
        ("private.txt", {}, "private.txt, which .gitignore or code.exclude leaves out"),
        (["-r private.txt"], {}, "`-r private.txt` names private.txt, which .gitignore"),
        (["-c absent.txt"], {}, "a file that does not exist"),
        (["-r code/absent.txt"], {}, "a file that does not exist"),
        (["-r base.txt"], {"code": None}, r"there is no \S+/dags/base.txt"),
        (["dist/a-1-py3-none-any.whl"], {}, "add it to code.include"),
        (["-f dist"], {}, "names dist, which .gitignore"),
        (["--no-index -f absent"], {}, "a path that does not exist in the code"),
        (["-e wheels"], {}, "a project with a pyproject.toml or setup.py that does not exist"),
        (["-e ."], {"code": LOCAL | {"exclude": "*.toml"}}, "names pyproject.toml, which .gitignore"),
        ("-e .", {"code": None}, "the job has no valid `code`"),
        ("-e .", {"code": {"path": "absent"}}, "there is no folder at"),
        ("outside.txt", {}, r"`./a.whl` in \S+/outside.txt names \S+/dags/a.whl, which is outside the code"),
        ("latin.txt", {}, "latin.txt is not UTF-8 text"),
        ("broken/pyproject.toml", {}, "is not valid TOML"),
        ("poetry/pyproject.toml", {}, r"lists no dependencies under \[project\]"),
        (["numpy", " "], {}, r"requirements\[1\]"),
    ],
    ids=str,
)
def test_what_will_not_be_in_the_pod_is_refused(parse, tmp_path, given, params, message):
    files = {"outside.txt": "./a.whl", "a.whl": "", "latin.txt": b"# caf\xe9"}
    write(
        tmp_path / "dags", files | {"broken/pyproject.toml": "[a", "poetry/pyproject.toml": "[tool.poetry]"}
    )

    with pytest.raises(InvalidJobError, match=message):
        parse(given, **params)


@pytest.mark.parametrize("given", ["absent.txt", "-e wheels", "./absent.whl"])
def test_a_pod_names_what_a_fetched_repository_lacks(parse, in_pod, given):
    with pytest.raises(UnusableError, match=r"there is no .* in \S+/code or "):
        in_pod(parse(given, code=GIT))
