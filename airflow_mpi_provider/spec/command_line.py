"""Reading and building the command lines that users give."""

import re
import shlex
from collections.abc import Sequence
from pathlib import PurePosixPath

_LAUNCHER = re.compile(r"(mpirun|mpiexec|orterun|prterun|horovodrun|deepspeed)(\.\w+)?")
_RANK_OPTIONS = ("-np", "--np", "-n", "--n", "--num-proc")
_PAST_OPTIONS = re.compile(r"\./.*|.*(\.py|\.sh|;)|(.*/)?python[\d.]*|&&|\|\|?")
# With these, the job's slots no longer bound the number of ranks.
_OWN_PLACEMENT = re.compile(r"(?i:oversubscribe)|^(-H|-f|--?hosts?|--?hostfile|--?machinefile|--?ppn)(=|$)")


def argv(command: str | Sequence[str] | None, args: Sequence[str], shell: str) -> tuple[str, ...]:
    """The exact arguments to execute. ``args`` reach a shell line as parameters, so they stay text.

    >>> argv("python train.py", ["$HOME"], "sh")
    ('sh', '-c', 'python train.py "$@"', 'sh', '$HOME')
    """
    if command is None:
        return ()
    if not isinstance(command, str):
        return (*command, *args)
    return (shell, "-c", f'{command} "$@"', shell, *args) if args else (shell, "-c", command)


def words(command: str | Sequence[str]) -> list[str]:
    """The words of a command line from its program on, looking inside ``sh -c``."""
    if not isinstance(command, str):
        if len(command) > 2 and command[0].endswith("sh") and re.fullmatch(r"-\w*c", command[1]):
            return words(command[2])
        return list(command)
    try:
        split = shlex.split(command.replace("\\\n", " "), comments=True)
    except ValueError:
        return []
    while split and (split[0] == "exec" or re.match(r"\w+=", split[0])):
        del split[0]
    return split


def _launches(line: Sequence[str]) -> bool:
    return bool(line and _LAUNCHER.fullmatch(PurePosixPath(line[0]).name))


def refuse_launcher(command: str | tuple[str, ...]) -> str | tuple[str, ...]:
    if _launches(line := words(command)):
        raise ValueError(
            f"this is what each rank runs, so it must not start {line[0]}. Drop that part (its options go in "
            'mpirun_args), or give the whole line as launcher={"command": …} (Chainer: master)'
        )
    return command


def launch_part(command: str | Sequence[str]) -> list[str]:
    """The words from the launcher on, where a line starts with one or a script names exactly one."""
    line = [word for word in words(command) if word.strip()]
    starts = [index for index, word in enumerate(line) if _launches([word])]
    return line[starts[0] :] if len(starts) == 1 or _launches(line) else []


def literal_ranks(command: str | Sequence[str]) -> int | None:
    """The number of ranks that a launcher's line spells out, if it does."""
    if line := launch_part(command):
        for option, value in zip(line, (*line[1:], ""), strict=True):
            name, equals, attached = option.partition("=")
            if name in _RANK_OPTIONS:
                value = attached if equals else value
                return int(value) if value.isdecimal() else None
            if _PAST_OPTIONS.fullmatch(option):
                break  # What follows belongs to the program.
    return None


def places_ranks_itself(command: str | Sequence[str]) -> bool:
    return any(_OWN_PLACEMENT.search(word) for word in words(command))


def is_elastic(command: str | Sequence[str]) -> bool:
    """Whether the launcher looks for workers itself, and carries on without those that it loses."""
    return any(word.partition("=")[0] == "--host-discovery-script" for word in words(command))


def with_hydra_tags(options: Sequence[str]) -> tuple[str, ...]:
    """These options of MPICH's or Intel's mpirun, and a rank tag unless they choose one.

    Tags also land inside long lines, and the "[0] " of ``-prepend-rank`` could not be told from the text.
    """
    tags = ("-prepend-pattern", "[%r]<output>:") if {"-l", "-prepend-pattern"}.isdisjoint(options) else ()
    return (*tags, *(word for word in options if word != "-prepend-rank"))
