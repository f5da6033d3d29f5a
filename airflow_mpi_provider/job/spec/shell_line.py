"""Reading a shell line far enough to tell which programs it runs, and where its arguments go."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from airflow_mpi_provider.job.spec.shell_tokens import Kind, TokenizedLine, pieces

_SHELL = re.compile(r"(.*/)?(ba|da|a|k|z)?sh")
_PREFIX = re.compile(r"(?s)\w+=.*|[!{]|if|then|elif|else|while|until|do|exec|env|time|nohup")
_ENDS = (")", "}", "fi", "done", "esac")
PIPES = ("|", "|&")
# Utilities that often surround a training program in a line. They are never taken for the program.
_UTILITY = re.compile(
    r"[.:\[]|\[\[|awk|cat|cd|chmod|cp|curl|cut|date|df|echo|exit|export|false|find|for|free|e?grep|gzip|head"
    r"|hostname|kill|ln|logger|ls|lscpu|mkdir|mv|nvidia-smi|pip3?|printenv|printf|ps|pwd|rm|rsync|sed|seq|set"
    r"|sleep|sort|source|sync|tail|tar|tee|test|touch|tr|true|ts|ulimit|uniq|wait|wc|wget|yes|zcat"
)
_PARAMETER = re.compile(r"\$\{?[@*\d]")
_ALL_PARAMETERS = re.compile(r'"?\$(@|\{@\})"?')


@dataclass
class Command:
    """A simple command."""

    before: str = ""
    """The operator that joins it to the command before."""
    after: str = ""
    words: list[str] = field(default_factory=list)
    """The words as they are written, without redirections."""
    end: int = 0
    """The position in the line after the command's last word, or 0 if it has no word yet."""

    @property
    def name(self) -> str:
        return next((word for word in self.words if not _PREFIX.fullmatch(word)), "")

    @property
    def is_program(self) -> bool:
        if not self.name:
            return False
        base_name = self.name.removeprefix("/usr").removeprefix("/bin/")
        return not _UTILITY.fullmatch(base_name)

    @property
    def unquoted(self) -> list[str]:
        try:
            return shlex.split(" ".join(self.words))
        except ValueError:
            return []


def _commands(line: str) -> list[Command]:
    """The simple commands in order. A closing bracket counts as one, as ``done`` does."""
    commands = [Command()]
    is_target = False  # Whether the next word is the target of a redirection.
    for token in TokenizedLine(line).tokens:
        current = commands[-1]
        if token.kind is Kind.REDIRECTION:
            is_target = True
        elif token.kind is Kind.WORD:
            current.end = token.end
            if not is_target:
                current.words.append(token.text)
            is_target = False
        else:
            if current.end:
                current.after = token.text
                commands.append(Command(before=token.text))
            if token.text == ")":
                commands[-1].words = [")"]
                commands[-1].end = token.end
    return [command for command in commands if command.end]


def script_indexes(words: Sequence[str]) -> Iterator[tuple[str, int]]:
    """For each ``sh -c LINE`` in these words, the name of the shell and the index of the line."""
    shell = ""  # The shell whose options are being read.
    for index, (word, following) in enumerate(pairwise(words)):
        if shell and re.fullmatch(r"-[a-z]*c[a-z]*", word) and not following.startswith("-"):
            yield shell, index + 1
        if _SHELL.fullmatch(word):
            shell = word.rpartition("/")[2]
        elif not word.startswith(("-", "pipefail")):
            shell = ""


def scripts(words: Sequence[str]) -> Iterator[tuple[str, Sequence[str]]]:
    """Each line that these words give to ``sh -c``, with the words after it."""
    for _, index in script_indexes(words):
        yield words[index], words[index + 1 :]


def _reads_arguments(line: str) -> bool:
    """Whether the line uses its positional parameters."""
    expanded = []
    for command in _commands(line):
        loops_over_arguments = command.name == "for" and "in" not in command.words
        if command.name == "getopts" or loops_over_arguments:
            return True
        for word in command.words:
            # The shell expands nothing inside single quotes or after a backslash.
            expanded += [piece for piece in pieces(word) if piece[0] not in "'\\"]
    return bool(_PARAMETER.search("".join(expanded)))


def drops_arguments(words: Sequence[str]) -> bool:
    """Whether this is ``sh -c LINE`` with words after it that the line does not read."""
    if not words or not _SHELL.fullmatch(words[0]):
        return False
    script = next(scripts(words), None)
    if script is None:
        return False
    line, rest = script
    # The first word after the line becomes $0, so an option in that place is lost.
    if rest and re.match(r"--?\w", rest[0]) and "$0" not in line:
        return True
    placeholders = {words[0], "sh", "bash", "--", "_"}
    has_arguments = not placeholders.issuperset(rest)
    return has_arguments and not _reads_arguments(line)


def with_arguments(line: str) -> str:
    """The line with ``"$@"`` after its last command, unless it has placed that itself or that would be wrong.

    >>> with_arguments("cd /app && python train.py  # nightly")
    'cd /app && python train.py "$@"  # nightly'
    """
    commands = _commands(line)
    if not commands or _passes_arguments_itself(commands):
        return line
    if _arguments_are_a_command(commands):
        return f'{line} "$@"'
    if not _last_command_takes_arguments(line, commands):
        return line
    end = commands[-1].end
    return f'{line[:end]} "$@"{line[end:]}'


def _passes_arguments_itself(commands: Sequence[Command]) -> bool:
    # Inside a function that the line defines, "$@" stands for that function's arguments.
    if any(command.after == "(" for command in commands):
        return False
    for command in commands:
        if command.is_program and any(map(_ALL_PARAMETERS.fullmatch, command.words)):
            return True
    return False


def _arguments_are_a_command(commands: Sequence[Command]) -> bool:
    """Whether the line ends where a command must follow, as ``cd /app &&`` does."""
    last_operator = commands[-1].after
    if last_operator in ("&&", "||", *PIPES):
        return True
    return last_operator in (";", "&") and not any(command.is_program for command in commands)


def _last_command_takes_arguments(line: str, commands: Sequence[Command]) -> bool:
    """Whether arguments after the last command would reach the program that the user means."""
    *earlier, last = commands
    runs_in_background = last.after == "&"
    closes_a_block = last.name in _ENDS
    trailing_backslashes = len(line) - len(line.rstrip("\\"))
    ends_in_escape = trailing_backslashes % 2 == 1
    is_utility = bool(last.name) and not last.is_program
    is_utility_after_program = is_utility and any(command.is_program for command in earlier)
    is_fallback = last.before == "||" and earlier[-1].is_program
    if runs_in_background or closes_a_block or ends_in_escape or is_utility_after_program or is_fallback:
        return False
    return all(_script_receives_arguments(script, rest) for script, rest in scripts(last.unquoted))


def _script_receives_arguments(script: str, rest: Sequence[str]) -> bool:
    """Whether ``sh -c SCRIPT REST`` would read further words. Without ``rest``, the first becomes $0."""
    return _reads_arguments(script) and (bool(rest) or "$0" in script)


def executed(words: Sequence[str]) -> Iterator[str]:
    """The names of the programs that a command line starts itself."""
    if words:
        yield words[0].rpartition("/")[2]
    for line, _ in scripts(words):
        for command in _commands(line):
            yield command.name.strip("'\"").rpartition("/")[2]


def programs(words: Sequence[str], *, sourced: bool = False) -> Iterator[Sequence[str]]:
    """The words of a command line, or those of each program in the shell lines that it runs.

    >>> list(programs(["sh", "-c", "cd code && python train.py 'a b' > log"]))
    [['python', 'train.py', 'a b']]

    :param sourced: ``source FILE`` counts as a program too.
    """
    lines = [line for line, _ in scripts(words)]
    if not lines:
        yield words
    for line in lines:
        for command in _commands(line):
            if command.is_program or (sourced and command.name in (".", "source")):
                yield from programs(command.unquoted, sourced=sourced)


def first_script(words: Sequence[str]) -> str:
    """The file, by a relative path, that a command line runs before it does anything else.

    >>> first_script(["sh", "-c", "python -u train.py --data a.py"]), first_script(["sh", "-c", "cd a; ./b"])
    ('train.py', '')
    """
    script = next(scripts(words), None)
    if script is not None:
        line, _ = script
        commands = _commands(line)
        return first_script(commands[0].unquoted) if commands else ""
    for index, word in enumerate(words):
        is_executed_by_path = index == 0 and "/" in word
        is_script = word.endswith((".py", ".sh")) or is_executed_by_path
        if is_script and not word.startswith(("/", "-")):
            return word
    return ""


def modules_run(words: Sequence[str]) -> list[str]:
    """The top-level packages of the modules that a command line runs with ``-m``.

    >>> modules_run(["sh", "-c", "python -m torch.distributed.run --module acme.train -m 0.9"])
    ['torch', 'acme']
    """
    names = []
    for program in programs(words):
        for option, value in pairwise(program):
            name = value.partition(".")[0]
            if option in ("-m", "--module") and name.isidentifier():
                names.append(name)
    return names
