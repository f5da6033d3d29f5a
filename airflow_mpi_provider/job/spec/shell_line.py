"""Reading a shell line far enough to tell where its arguments go, and whose exit code it returns."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

_SHELL = re.compile(r"(.*/)?(ba|da|a|k|z)?sh")
_PIECE = re.compile(r"""(?as)\\.|'[^']*'|"(?:\\.|[^"\\])*"|`[^`]*`|\$\{[^{}]*\}|[^\s;&|<>()]""")
_BETWEEN_WORDS = re.compile(
    r"(?a)(?:[^\S\n]|\\\n)+|#.*|(?P<redirection>\d*(?:<<[<-]?|[<>][&>|]?)(?!\()|&>>?)"
    r"|(?P<operator>&&|\|[|&]?|;;?|[&()\n])"
)
_PREFIX = re.compile(r"(?s)\w+=.*|[!{]|if|then|elif|else|while|until|do|exec|env|time|nohup")
_ENDS = (")", "}", "fi", "done", "esac")
_PIPES = ("|", "|&")
# What stands around a training program in a line, and is not taken for it.
_UTILITY = re.compile(
    r"[.:\[]|\[\[|awk|cat|cd|chmod|cp|curl|cut|date|df|echo|exit|export|false|find|for|free|e?grep|gzip|head"
    r"|hostname|kill|ln|logger|ls|lscpu|mkdir|mv|nvidia-smi|pip3?|printenv|printf|ps|pwd|rm|rsync|sed|seq|set"
    r"|sleep|sort|source|sync|tail|tar|tee|test|touch|tr|true|ts|ulimit|uniq|wait|wc|wget|yes|zcat"
)
_PARAMETER = re.compile(r"\$\{?[@*\d]")


@dataclass
class _Command:
    before: str = ""
    """The operator that joins it to the command before."""
    after: str = ""
    words: list[str] = field(default_factory=list)
    """As written, without redirections."""
    end: int = 0

    @property
    def name(self) -> str:
        return next((word for word in self.words if not _PREFIX.fullmatch(word)), "")

    @property
    def is_program(self) -> bool:
        return bool(self.name) and not _UTILITY.fullmatch(
            self.name.removeprefix("/usr").removeprefix("/bin/")
        )

    @property
    def unquoted(self) -> list[str]:
        try:
            return shlex.split(" ".join(self.words))
        except ValueError:
            return []


def _word_end(line: str, at: int) -> int:
    depth = 0
    while at < len(line):
        if line.startswith(("$(", "<(", ">(", "=("), at):
            depth, at = depth + 1, at + 2
        elif piece := _PIECE.match(line, at):
            at = piece.end()
        elif depth:
            depth, at = depth + (line[at] == "(") - (line[at] == ")"), at + 1
        else:
            break
    return at


def _commands(line: str) -> list[_Command]:
    """The simple commands in order. A closing bracket counts as one, as ``done`` does."""
    commands, at, redirection = [_Command()], 0, ""
    delimiters: list[str] = []
    while at < len(line):
        last = commands[-1]
        if (gap := _BETWEEN_WORDS.match(line, at)) is None:
            last.end = _word_end(line, at)
            word, at = line[at : last.end], last.end
            if not redirection:
                last.words.append(word)
            elif redirection.lstrip("0123456789") in ("<<", "<<-"):
                delimiters.append(re.sub(r"""['"\\]""", "", word))
            redirection = ""
            continue
        at, redirection = gap.end(), gap["redirection"] or redirection
        if operator := gap["operator"]:
            if last.end:
                last.after = operator
                commands.append(_Command(before=operator))
            if operator == ")":
                commands[-1].words, commands[-1].end = [")"], at
            while operator == "\n" and delimiters:
                close = re.compile(rf"(?m)^\t*{re.escape(delimiters.pop(0))}$").search(line, at)
                at = close.end() if close else len(line)
    return [command for command in commands if command.end]


def scripts(words: Sequence[str]) -> Iterator[tuple[str, Sequence[str]]]:
    """Each line that these words give to ``sh -c``, with the words after it."""
    shell = False
    for index, (word, following) in enumerate(pairwise(words)):
        if shell and re.fullmatch(r"-[a-z]*c[a-z]*", word) and not following.startswith("-"):
            yield following, words[index + 2 :]
        shell = bool(_SHELL.fullmatch(word)) or (shell and word.startswith(("-", "pipefail")))


def _reads_arguments(line: str) -> bool:
    commands = _commands(line)
    pieces = (piece for command in commands for word in command.words for piece in _PIECE.findall(word))
    return bool(_PARAMETER.search("".join(piece for piece in pieces if piece[0] not in "'\\"))) or any(
        command.name == "getopts" or (command.name == "for" and "in" not in command.words)
        for command in commands
    )


def drops_arguments(words: Sequence[str]) -> bool:
    """Whether this is ``sh -c LINE`` with words after it that the line does not read."""
    for line, rest in scripts(words) if words and _SHELL.fullmatch(words[0]) else ():
        # The first of them becomes $0, which is meant for a name.
        if rest and re.match(r"--?\w", rest[0]) and "$0" not in line:
            return True
        return bool(set(rest) - {words[0], "sh", "bash", "--", "_"}) and not _reads_arguments(line)
    return False


def with_arguments(line: str) -> str:
    """The line with ``"$@"`` after its last command, unless it has placed that itself or that would be wrong.

    >>> with_arguments("cd /app && python train.py  # nightly")
    'cd /app && python train.py "$@"  # nightly'
    """
    if not (commands := _commands(line)):
        return line
    *earlier, last = commands
    programs = [command for command in commands if command.is_program]
    if not any(command.after == "(" for command in commands) and any(
        re.fullmatch(r'"?\$(@|\{@\})"?', word) for command in programs for word in command.words
    ):
        return line
    if last.after in ("&&", "||", *_PIPES) or (last.after in (";", "&") and not programs):
        # As in `cd /app &&`: the arguments are a command themselves.
        return f'{line} "$@"'
    misplaced = (
        last.after == "&"
        or last.name in _ENDS
        or (len(line) - len(line.rstrip("\\"))) % 2
        or (programs and last.name and not last.is_program)
        or (last.before == "||" and earlier[-1].is_program)
        or any(not (_reads_arguments(own) and (rest or "$0" in own)) for own, rest in scripts(last.unquoted))
    )
    return line if misplaced else f'{line[: last.end]} "$@"{line[last.end :]}'


def executed(words: Sequence[str]) -> Iterator[str]:
    """The names of the programs that a command line starts itself."""
    yield from (word.rpartition("/")[2] for word in words[:1])
    for line, _ in scripts(words):
        yield from (command.name.strip("'\"").rpartition("/")[2] for command in _commands(line))


def programs(words: Sequence[str]) -> Iterator[Sequence[str]]:
    """The words of a command line, or those of each program in the shell lines that it runs.

    >>> list(programs(["sh", "-c", "cd code && python train.py 'a b' > log"]))
    [['python', 'train.py', 'a b']]
    """
    if not (lines := [line for line, _ in scripts(words)]):
        yield words
    for command in (command for line in lines for command in _commands(line) if command.is_program):
        yield from programs(command.unquoted)


def first_script(words: Sequence[str]) -> str:
    """The file, by a relative path, that a command line runs before it does anything else.

    >>> first_script(["sh", "-c", "python -u train.py --data a.py"]), first_script(["sh", "-c", "cd a; ./b"])
    ('train.py', '')
    """
    for line, _ in scripts(words):
        return next((first_script(command.unquoted) for command in _commands(line)), "")
    found = (
        word for at, word in enumerate(words) if word.endswith((".py", ".sh")) or (not at and "/" in word)
    )
    return next((word for word in found if not word.startswith(("/", "-"))), "")


def hidden_by_pipe(words: Sequence[str]) -> Iterator[str]:
    """The commands in this command line into which a program is piped, so that its exit code is lost."""
    if any("pipefail" in word or "PIPESTATUS" in word for word in words):
        return
    for line, _ in scripts(words):
        commands = _commands(line)
        for command, following in pairwise(commands):
            pattern = command.before == ";;" or command.name == "case" or following.after == ")"
            if command.after in _PIPES and command.is_program and not (pattern and "esac" in line):
                yield following.name
        for command in commands:
            yield from hidden_by_pipe(command.unquoted)
