"""Which files of `code.path` are sent. Git itself is the reference for `.gitignore` files."""

import io
import subprocess
import tarfile
from random import Random

import pytest

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.job.spec.summary import describe
from airflow_mpi_provider.runner.parsing.parse import parse_job


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def job(folder, **code):
    return parse_job("mpi", {"image": "a", "command": "b", "code": {"path": "."} | code}, folder)


def sent(folder, **code):
    with tarfile.open(fileobj=io.BytesIO(job(folder, **code).code.archive.compressed)) as archive:
        return {name for name in archive.getnames() if not name.endswith(".gitignore")}


def test_every_gitignore_from_the_repository_s_root_down_applies(tmp_path):
    files = {
        ".gitignore": "*.py",  # This one is outside the repository.
        "repo/.git": "gitdir: a worktree has a file here",
        "repo/.gitignore": "*.pem\n/ml/trainer/local.yaml\n/train.py",
        "repo/ml/.gitignore": ".env.*\nwandb/",
        "repo/ml/trainer/certs/.gitignore": "!ca.pem",
    }
    names = ["train.py", "dev.pem", ".env.local", "local.yaml", "wandb/run", "certs/ca.pem", "certs/my.pem"]
    write(tmp_path, files | {f"repo/ml/trainer/{name}": "" for name in names})
    assert sent(tmp_path / "repo/ml/trainer") == {"train.py", "certs/ca.pem"}
    assert "Code: 4 files and 1 folder left out" in describe(job(tmp_path / "repo/ml/trainer"))


def test_outside_a_repository_the_rules_begin_at_the_folder(tmp_path):
    write(tmp_path, {".gitignore": "*.py", "a/.gitignore": "*.pem", "a/train.py": "", "a/b/dev.pem": ""})
    assert sent(tmp_path / "a") == {"train.py"}


def test_a_folder_that_is_ignored_whole_can_be_sent_without_its_keys(tmp_path):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "build/\n*.pem", "build/a/x.py": "", "build/a/k.pem": ""})
    assert sent(tmp_path / "build/a") == {"x.py"}


def test_a_link_does_not_carry_what_is_ignored(tmp_path):
    files = {".git/HEAD": "", ".gitignore": "/keys/\n/shared/local.ini", "app/train.py": ""}
    write(tmp_path, files | {"keys/id": "", "shared/local.ini": "", "shared/util.py": ""})
    for name, target in {"key": "../keys/id", "keys": "../keys", "lib": "../shared"}.items():
        (tmp_path / "app" / name).symlink_to(target)
    (tmp_path / "current").symlink_to("app")
    assert sent(tmp_path / "current") == {"train.py", "lib/util.py"}


@pytest.mark.parametrize(
    "content",
    [
        b"*.pem\r\nlogs/\r\n",
        b"\xef\xbb\xbf*.pem\nlogs/",
        b"# Schl\xfcssel\n*.pem  \n\nlogs\n",
        b"!\nnot a pattern\\\n[\n*.pem\n/logs/",
    ],
)
def test_a_gitignore_is_read_as_people_save_it(tmp_path, content):
    write(tmp_path, {".gitignore": content, "train.py": "", "dev.pem": "", "logs/1": ""})
    assert sent(tmp_path) == {"train.py"}


TREE = ["a.py", "k.pem", ".env", "src/b.py", "src/c.csv", "src/raw/d.csv", "data/v.json", "data/raw/e.json"]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ({}, "a.py src/b.py src/c.csv src/raw/d.csv"),
        ({"exclude": "*.csv", "include": "k.pem"}, "a.py k.pem src/b.py"),
        ({"exclude": ["*.csv"], "include": ["d.csv"]}, "a.py src/b.py src/raw/d.csv"),
        ({"exclude": ["./src/"], "include": ["src/raw/"]}, "a.py src/raw/d.csv"),
        ({"exclude": ["src"], "include": ["data/v.json"]}, "a.py data/v.json"),
        ({"exclude": ["src"], "include": ["*.json"]}, "a.py"),
        ({"exclude": ["src"], "include": ["**/*.json"]}, "a.py data/v.json data/raw/e.json"),
        ({"exclude": ["src", "data/raw/"], "include": ["data/"]}, "a.py data/v.json"),
        ({"exclude": ["*"], "include": ["*.py"]}, "a.py src/b.py"),
        ({"exclude": ["*"], "include": ["src/"]}, "src/b.py src/c.csv src/raw/d.csv"),
        ({"exclude": "['src', 'a.py']", "include": [".env"]}, ".env"),
        ({"exclude": ["src/*", "!src/b.py"], "include": ["data", "!raw/"]}, "a.py src/b.py data/v.json"),
        ({"include": ["*"]}, " ".join(name for name in TREE if name != ".env")),
    ],
)
def test_exclude_and_include_lie_on_top(tmp_path, code, expected):
    write(tmp_path, dict.fromkeys(TREE, "") | {".gitignore": "*.pem\ndata/"})
    assert sent(tmp_path, **code) == set(expected.split())


def test_an_ignored_folder_counts_towards_no_limit(tmp_path):
    write(tmp_path, {".gitignore": "venv/", "train.py": "", "venv/big": bytes(21 * 2**20)})
    assert sent(tmp_path) == {"train.py"}


@pytest.mark.parametrize(
    ("gitignore", "code", "words"),
    [
        ("*.pem".encode("utf-16"), {}, r"\.gitignore is not UTF-8"),
        ("*", {}, "leave out all of .* include"),
        ("", {"exclude": ["data\\raw"]}, "separate folders with /"),
        ("", {"include": ["../key"]}, "leads out of the folder"),
        ("", {"exclude": [" "]}, "one gitignore pattern"),
        ("", {"path": None, "git": "https://git.example/a", "exclude": ["a"]}, "go with path"),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, gitignore, code, words):
    write(tmp_path, {".gitignore": gitignore, "train.py": ""})
    with pytest.raises(InvalidJobError, match=words):
        job(tmp_path, **code)


PATTERNS = [
    *("*", "*/", "*.py", "*.pem", "a", "a/", "/a", "b/", "a/b", "a/*", "a/**", "/*", "**/b", "a/**/k.pem"),
    *("*/x.py", "b/*.pem", "k.*", "?.py", "[ab]", "[!a]", "/x.py", "**/b/", "a/b/"),
    *("**", "a/**/", "**/a/**", "[^b]", "\\x.py", "k.pem ", "#a", "[a-b]/"),
]
FOLDERS = ["", "a/", "b/", "a/a/", "a/b/", "b/a/", "a/b/a/"]


@pytest.mark.parametrize("seed", range(60))
def test_the_files_are_those_that_git_would_add(tmp_path, seed):
    random = Random(seed)
    files = {folder + name: "" for folder in FOLDERS for name in ("x.py", "k.pem")}
    for folder in ["", *random.sample(FOLDERS, 2)]:
        lines = (random.choice(["", "", "!"]) + each for each in random.sample(PATTERNS, 4))
        files[f"{folder}.gitignore"] = "\n".join(lines) + "\n!.gitignore"
    write(tmp_path, files)
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    command = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    listed = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert sorted(file.name for file in job(tmp_path).code.archive.folder.files()) == sorted(listed)
