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
# Utilities that often surround a training program in a line. They are never taken for the program.
_UTILITY = re.compile(
    r"[.:\[]|\[\[|awk|cat|cd|chmod|cp|curl|cut|date|df|echo|exit|export|false|find|for|free|e?grep|gzip|head"
    r"|hostname|kill|ln|logger|ls|lscpu|mkdir|mv|nvidia-smi|pip3?|printenv|printf|ps|pwd|rm|rsync|sed|seq|set"
    r"|sleep|sort|source|sync|tail|tar|tee|test|touch|tr|true|ts|ulimit|uniq|wait|wc|wget|yes|zcat"
)
_PARAMETER = re.compile(r"\$\{?[@*\d]")
_ALL_PARAMETERS = re.compile(r'"?\$(@|\{@\})"?')


@dataclass
class _Command:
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


def _word_end(line: str, at: int) -> int:
    """Where the word that starts at ``at`` ends. A substitution is part of the word, with all it holds."""
    depth = 0
    while at < len(line):
        if line.startswith(("$(", "<(", ">(", "=("), at):
            depth += 1
            at += 2
        elif piece := _PIECE.match(line, at):
            at = piece.end()
        elif depth:
            if line[at] == "(":
                depth += 1
            elif line[at] == ")":
                depth -= 1
            at += 1
        else:
            break
    return at


def _commands(line: str) -> list[_Command]:
    """The simple commands in order. A closing bracket counts as one, as ``done`` does."""
    commands = [_Command()]
    at = 0
    redirection = ""  # The redirection whose target is the next word.
    delimiters: list[str] = []  # The delimiters of the here-documents that start on the next line.
    while at < len(line):
        current = commands[-1]
        gap = _BETWEEN_WORDS.match(line, at)
        if gap is None:
            current.end = _word_end(line, at)
            word = line[at : current.end]
            at = current.end
            if not redirection:
                current.words.append(word)
            elif redirection.lstrip("0123456789") in ("<<", "<<-"):
                delimiters.append(re.sub(r"""['"\\]""", "", word))
            redirection = ""
            continue
        at = gap.end()
        if gap["redirection"]:
            redirection = gap["redirection"]
        operator = gap["operator"]
        if operator and current.end:
            current.after = operator
            commands.append(_Command(before=operator))
        if operator == ")":
            commands[-1].words = [")"]
            commands[-1].end = at
        elif operator == "\n":
            while delimiters:
                at = _here_document_end(line, at, delimiters.pop(0))
    return [command for command in commands if command.end]


def _here_document_end(line: str, start: int, delimiter: str) -> int:
    closing = re.compile(rf"(?m)^\t*{re.escape(delimiter)}$").search(line, start)
    return closing.end() if closing else len(line)


def scripts(words: Sequence[str]) -> Iterator[tuple[str, Sequence[str]]]:
    """Each line that these words give to ``sh -c``, with the words after it."""
    in_shell_options = False
    for index, (word, following) in enumerate(pairwise(words)):
        if in_shell_options and re.fullmatch(r"-[a-z]*c[a-z]*", word) and not following.startswith("-"):
            yield following, words[index + 2 :]
        if _SHELL.fullmatch(word):
            in_shell_options = True
        elif not word.startswith(("-", "pipefail")):
            in_shell_options = False


def _reads_arguments(line: str) -> bool:
    """Whether the line uses its positional parameters."""
    expanded = []
    for command in _commands(line):
        loops_over_arguments = command.name == "for" and "in" not in command.words
        if command.name == "getopts" or loops_over_arguments:
            return True
        for word in command.words:
            # The shell expands nothing inside single quotes or after a backslash.
            expanded += [piece for piece in _PIECE.findall(word) if piece[0] not in "'\\"]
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


def _passes_arguments_itself(commands: Sequence[_Command]) -> bool:
    # Inside a function that the line defines, "$@" stands for that function's arguments.
    if any(command.after == "(" for command in commands):
        return False
    for command in commands:
        if command.is_program and any(map(_ALL_PARAMETERS.fullmatch, command.words)):
            return True
    return False


def _arguments_are_a_command(commands: Sequence[_Command]) -> bool:
    """Whether the line ends where a command must follow, as ``cd /app &&`` does."""
    last_operator = commands[-1].after
    if last_operator in ("&&", "||", *_PIPES):
        return True
    return last_operator in (";", "&") and not any(command.is_program for command in commands)


def _last_command_takes_arguments(line: str, commands: Sequence[_Command]) -> bool:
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


def programs(words: Sequence[str]) -> Iterator[Sequence[str]]:
    """The words of a command line, or those of each program in the shell lines that it runs.

    >>> list(programs(["sh", "-c", "cd code && python train.py 'a b' > log"]))
    [['python', 'train.py', 'a b']]
    """
    lines = [line for line, _ in scripts(words)]
    if not lines:
        yield words
    for line in lines:
        for command in _commands(line):
            if command.is_program:
                yield from programs(command.unquoted)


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


def hidden_by_pipe(words: Sequence[str]) -> Iterator[str]:
    """The commands in this command line into which a program is piped, so that its exit code is lost."""
    if any("pipefail" in word or "PIPESTATUS" in word for word in words):
        return
    for line, _ in scripts(words):
        commands = _commands(line)
        for command, following in pairwise(commands):
            # In a pattern of `case`, a bar separates alternatives and is not a pipe.
            may_be_pattern = command.before == ";;" or command.name == "case" or following.after == ")"
            if may_be_pattern and "esac" in line:
                continue
            if command.after in _PIPES and command.is_program:
                yield following.name
        for command in commands:
            yield from hidden_by_pipe(command.unquoted)
