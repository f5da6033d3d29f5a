"""Reading a command, and the shell scripts that it runs, for a launcher and for the steps before its last."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from airflow_mpi_provider.frameworks import torchrun
from airflow_mpi_provider.job.spec.files import shell_script
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.shell_line import programs

_ACCELERATE = re.compile(
    r"(accelerate(\.commands\.accelerate_cli)? launch|accelerate[.-](commands\.)?launch) "
)
_DEEPSPEED = re.compile(r"deepspeed(\.launcher\.runner)? (.* )?(\S+\.py|--module)( |$)")
_OF_MPI = re.compile(r"(mpirun|mpiexec|horovodrun)(\.\w+)?")
_TRANSFER = re.compile(
    r"aws|az|gcloud|gsutil|s5cmd|rclone|scp|git|hf|huggingface-cli|wandb|trap|return|unset"
)
"""These may follow the training in a script, and never are the training."""
_NEW_PYTHON_PATH = re.compile(r"\bPYTHONPATH=(?!\S{0,2000}\$\{?PYTHONPATH\b)|\bunset PYTHONPATH\b")
_LOOKS_FOR_PYTHON = re.compile(r"\b(which|command -v|type -[pP]) python")
_MAX_DEPTH = 5
_MAX_STEPS = 200


class Command:
    """The programs that one pod's command runs, as far as the job's own files show them."""

    def __init__(self, spec: JobSpec, line: Sequence[str]) -> None:
        self._scripts = _shell_scripts(spec)
        self._line = line
        self._read: set[str] = set()
        self._programs = list(self._programs_of(line, 0))

    @property
    def starts_launcher(self) -> bool:
        return any(torchrun.calls(words) or _starts_other_launcher(words) for words in self._programs)

    @property
    def replaces_python_path(self) -> bool:
        """Whether it does, and would not notice a script of ours in the place of ``python``."""
        text = "\n".join((*self._line, *(self._scripts[path] for path in self._read)))
        return bool(_NEW_PYTHON_PATH.search(text)) and not _LOOKS_FOR_PYTHON.search(text)

    @property
    def earlier_steps(self) -> tuple[str, ...]:
        """The scripts and modules of all programs but the last, as Python calls them in ``sys.argv[0]``."""
        candidates = [words for words in self._programs if not _TRANSFER.fullmatch(_name(words[0]))]
        if not candidates:
            return ()
        *earlier, last = candidates
        names = {name for words in earlier for name in _script_names(words)}
        return tuple(sorted(names - set(map(_name, last))))[:_MAX_STEPS]

    def _programs_of(self, line: Sequence[str], depth: int) -> Iterator[Sequence[str]]:
        for words in programs(line, sourced=True):
            path = self._script_run_by(words) if depth < _MAX_DEPTH else None
            if path is None:
                if words and words[0] not in (".", "source"):
                    yield words
            elif path not in self._read:
                self._read.add(path)
                yield from self._programs_of(("sh", "-c", f" {self._scripts[path]}"), depth + 1)

    def _script_run_by(self, words: Sequence[str]) -> str | None:
        """The working folder is not known here, so the script whose path ends most like the word is taken."""
        for word in words:
            if re.fullmatch(r"python[\d.]*|.*\.py", _name(word)) or torchrun.is_name(_name(word)):
                return None
            named = [path for path in self._scripts if _name(path) == _name(word)]
            if named:
                return max(named, key=lambda path: _common_end(path, word))
        return None


def mpi_launcher(line: Sequence[str]) -> str | None:
    """The name of the launcher for MPI that a command line starts, if it starts one."""
    return next((words[0] for words in torchrun.launches(line) if _OF_MPI.fullmatch(words[0])), None)


def _starts_other_launcher(words: Sequence[str]) -> bool:
    lines = (" ".join(line) for line in torchrun.launches(words))
    return any(_ACCELERATE.match(line) or _DEEPSPEED.match(line) for line in lines)


def _shell_scripts(spec: JobSpec) -> Mapping[str, str]:
    contents = {path: file.content for path, file in spec.files.items()}
    for item in spec.manifest.extra_objects if spec.manifest else ():
        if item["kind"] == "ConfigMap":
            contents |= {key: str(text).encode() for key, text in (item.get("data") or {}).items()}
    scripts = {path: text for path, content in contents.items() if (text := shell_script(path, content))}
    archive = spec.code.archive if spec.code else None
    return scripts | (archive.shell_scripts if archive else {})


def _name(word: str) -> str:
    return word.rpartition("/")[2]


def _script_names(words: Sequence[str]) -> Iterator[str]:
    """Other arguments stay out of the job's settings, since one may be a secret."""
    for before, word in zip(("", *words), words, strict=False):
        is_assignment = "=" in word
        if word == "-c" or (not is_assignment and (before in ("", "-m") or word.endswith(".py"))):
            yield _name(word)


def _common_end(first: str, second: str) -> int:
    pairs = zip(reversed(PurePosixPath(first).parts), reversed(PurePosixPath(second).parts), strict=False)
    return next((count for count, (one, other) in enumerate(pairs) if one != other), len(first.split("/")))
