"""Reading and building the command lines that users give."""

import re
import shlex
from collections.abc import Sequence
from pathlib import PurePosixPath

from airflow_mpi_provider.job.spec.shell_line import with_arguments

_LAUNCHER = re.compile(r"(mpirun|mpiexec|orterun|prterun|horovodrun|deepspeed)(\.\w+)?")
_RANK_OPTIONS = ("-np", "--np", "-n", "--n", "-c", "--num-proc")
# The options of Open MPI, Hydra and Horovod that take no value.
_NO_VALUE = re.compile(
    r"[lqv]|allow-run-as-root|(no-?)?oversubscribe|(tag|timestamp)-output|merge-stderr-to-stdout|verbose|quiet"
    r"|(display|report)-(devel-)?(map|allocation|bindings|topo)|use-hwthread-cpus|no-?local|noprefix|pernode"
    r"|by(node|slot|core)|bind-to-(core|socket)|enable-recovery|continuous|debug(-daemons|-devel)?|xml"
    r"|leave-session-attached|g?env(all|none)|prepend-rank|print-(all-exitcodes|rank-map)|ordered-output|rr"
    r"|disable-(auto-cleanup|x|cache)|enable-x|gloo|mpi|autotune|(no-)?hierarchical-all(reduce|gather)"
)
_TWO_VALUES = re.compile(r"(g|o|prte|pmix)?mca|g?env")
_PATH_VALUE = re.compile(r"[xf]|g?wd(ir)?|(host|machine|rank)file|path|prefix|.*-(filename|files|agent)")
_PROGRAM = re.compile(r"\./.*|.*(\.py|\.sh|;)|(.*/)?python[\d.]*|&&|\|\|?")
# Options with which the job's slots no longer limit the number of ranks.
_OWN_PLACEMENT = re.compile(r"(?i:oversubscribe)|^(-H|-f|--?hosts?|--?hostfile|--?machinefile|--?ppn)(=|$)")
_MPIRUN = r"\b(?:mpirun|mpiexec|orterun)\b"
# A program may read mpirun's output if mpirun is inside a substitution, before a pipe or a redirection, or in
# a function that may be called in those ways.
_CAPTURED = re.compile(
    rf"(?:\$\([^)]{{0,500}}|`[^`]{{0,500}}){_MPIRUN}|{_MPIRUN}(?:\\\n|[^\n]){{0,4000}}?(?<!\|)[|>](?![|&])"
    r"|\(\)\s{0,20}\{|\bfunction\b|\b(?:done|fi|exec)\s{0,20}[|>]|[})] {0,20}[|>]"
)
_OWN_OUTPUT = re.compile(
    r"(?<!\S)--?(output|output-filename|output-directory|xml|xml-file|xterm|timestamp-output|path"
    r"|(outfile|errfile|prepend)-pattern)(?![^\s=])|orte_(output_filename|xml|timestamp_output)"
)
_OWN_BINDING = re.compile(r"(?i)\bpe(-list)?=|cpus-per-|--?(rankfile|rf|cpu-set|cpu-list)\b|-bind-to-")


def literal(text: str) -> str:
    """Text that Kubernetes passes on as it is, in a command, an argument or a variable.

    >>> literal("$(date) $$ $HOME")
    '$$(date) $$$ $HOME'
    """
    return re.sub(r"\$(?=[$(])", "$$", text)


def argv(command: str | Sequence[str] | None, args: Sequence[str], shell: str) -> tuple[str, ...]:
    """The exact arguments to execute. ``args`` reach a shell line as parameters, so they stay text.

    >>> argv("python train.py", ["$HOME"], "sh")
    ('sh', '-c', 'python train.py "$@"', 'sh', '$HOME')
    """
    if command is None:
        return ()
    if not isinstance(command, str):
        return (*command, *args)
    if not args:
        return (shell, "-c", command)
    return (shell, "-c", with_arguments(command), shell, *args)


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
    line = words(command)
    if _launches(line):
        raise ValueError(
            f"this is what each rank runs, so it must not start {line[0]}. Drop that part (its options go in "
            'mpirun_args), or give the whole line as launcher={"command": …} (Chainer: master)'
        )
    return command


def launch_part(command: str | Sequence[str]) -> list[str]:
    """The words from the launcher on, where a line starts with one or a script names exactly one."""
    line = [word for word in words(command) if word.strip()]
    starts = [index for index, word in enumerate(line) if _launches([word])]
    if len(starts) == 1 or _launches(line):
        return line[starts[0] :]
    return []


def literal_ranks(command: str | Sequence[str]) -> int | None:
    """The number of ranks that a launcher's options spell out, if they do."""
    line = launch_part(command)
    position = 1
    # A variable or a substitution may stand for options. Any other word starts the program's own arguments.
    while position < len(line) and line[position].startswith(("-", "$", "`")):
        option, equals, attached = line[position].partition("=")
        position += 1
        following = line[position] if position < len(line) else "-"
        if option in _RANK_OPTIONS:
            value = attached if equals else following
            return int(value) if value.isdecimal() and len(value) < 10 else None
        if option.startswith("-") and not equals:
            position += _value_count(option.lstrip("-"), following)
    return None


def _value_count(name: str, following: str) -> int:
    """How many of the words after a launcher's option are its values."""
    if _NO_VALUE.fullmatch(name):
        return 0
    if _TWO_VALUES.fullmatch(name):
        return 1 if "=" in following else 2
    if _PATH_VALUE.fullmatch(name):
        return 1
    # Any other option has one value, unless the next word looks like an option or a program.
    if following.startswith("-") or _PROGRAM.fullmatch(following):
        return 0
    return 1


def places_ranks_itself(command: str | Sequence[str]) -> bool:
    return any(_OWN_PLACEMENT.search(word) for word in words(command))


def output_is_only_logged(line: Sequence[str]) -> bool:
    """Whether a launcher's line shows an mpirun, and no way for a program to read what that prints.

    >>> output_is_only_logged(["sh", "-c", "cd /app && mpirun -np $(nproc) train 2>&1"])
    True
    >>> output_is_only_logged(["sh", "-c", "first=$(mpirun -np 1 hostname -i)"])
    False
    """
    if _launches(line):
        return True
    text = "\n".join(line)
    return bool(re.search(_MPIRUN, text)) and not _CAPTURED.search(text)


def routes_output(line: Sequence[str]) -> bool:
    """Whether mpirun has to see the ranks' output as they write it, or look for their program itself."""
    return bool(_OWN_OUTPUT.search(" ".join(line)))


def binds_ranks_itself(line: Sequence[str]) -> bool:
    return any(_OWN_BINDING.search(word) for word in line)


def is_elastic(command: str | Sequence[str]) -> bool:
    """Whether the launcher looks for workers itself, and carries on without those that it loses."""
    return any(word.partition("=")[0] == "--host-discovery-script" for word in words(command))


def with_hydra_tags(options: Sequence[str]) -> tuple[str, ...]:
    """These options of MPICH's or Intel's mpirun, and a rank tag unless they choose one.

    Tags also land inside long lines, and the "[0] " of ``-prepend-rank`` could not be told from the text.
    """
    kept = tuple(word for word in options if word != "-prepend-rank")
    if "-l" in options or "-prepend-pattern" in options:
        return kept
    return ("-prepend-pattern", "[%r]<output>:", *kept)
