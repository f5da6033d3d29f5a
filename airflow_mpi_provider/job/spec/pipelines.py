"""Making a pipeline fail when a program in it fails, in shells that have no ``pipefail``.

``train | tee log`` becomes the following, after the definitions of the functions that it calls::

    ( am_pipeline 1 && :; ( am_stage 1 && :; ( train ) ) | tee log )

Each of the two functions sets an EXIT trap in its subshell. The trap of a stage writes a failure's code to a
file, and the trap of the pipeline exits with that code. A command that took the code with ``||`` would turn
``set -e`` off inside the stage, which a trap does not. The innermost subshell lets the stage use ``exec`` and
traps of its own. Both functions return the ``$?`` that they found, because the stage may read it, and
``&& :`` keeps ``set -e`` from acting on that.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, pairwise

from airflow_mpi_provider.job.spec.shell_line import PIPES, Command, script_indexes
from airflow_mpi_provider.job.spec.shell_tokens import Kind, Token, TokenizedLine, pieces

# The second folder serves where the first is full or read-only.
_FOLDERS = '"${TMPDIR:-/tmp}" /dev/shm'
_FUNCTION_BODIES = {
    # The arguments are the numbers of the watched stages, from right to left. Subshells share $$, so the
    # process ID from /proc separates concurrent runs of one pipeline. A killed run may have left files.
    "am_pipeline": (
        "am_before=$?",
        'IFS=" " read -r am_pid am_rest </proc/self/stat || am_pid=$$',
        "am_name=airflow-mpi-pipe.${AIRFLOW_MPI_POD-}.$am_pid",
        'am_collect "$@"',
        "am_stages=",
        'for am_number do am_stages="$am_stages $am_number"; done',
        "trap am_finish EXIT",
        'return "$am_before"',
    ),
    "am_stage": ("am_before=$?", "am_number=$1", "trap am_note EXIT", 'return "$am_before"'),
    # SIGPIPE gives 141, and Python's BrokenPipeError gives 1 or 120. These have other causes too, so an
    # empty line is written to learn whether the reader has left.
    "am_note": (
        "am_code=$?",
        'trap "" PIPE',
        "case $am_code in 0) exit 0;; 1|120|141) echo || exit 0;; esac",
        f'for am_dir in {_FOLDERS}; do echo "$am_code" >|"$am_dir/$am_name.$am_number" && break; done',
        "exit 0",
    ),
    "am_finish": ("am_code=$?", "unset IFS", "am_collect $am_stages || :", 'exit "$am_code"'),
    # Each file is emptied first, because the image may have no rm.
    "am_collect": (
        f"for am_number do for am_dir in {_FOLDERS}; do am_file=$am_dir/$am_name.$am_number",
        '[ -s "$am_file" ] && IFS= read -r am_code <"$am_file" && true >|"$am_file"'
        ' && command -p rm -f "$am_file"',
        "done; done",
    ),
}
_WATCHED_STAGE = re.compile(r"\( am_(stage|hold) ")

_HANDLES_PIPES_ITSELF = re.compile("pipefail|PIPESTATUS")
# With lastpipe, the last stage must stay in the main shell. An exported function would run without ours.
_CANNOT_BE_REWRITTEN = re.compile(r"lastpipe|\b(export|declare|typeset) +-[a-z]?f")
# These have another grammar, run the last stage in the main shell, and end a function's traps with it.
_OTHER_SHELLS = ("ksh", "zsh")
# These join their arguments and give the result to another shell, which removes one level of quotes.
_JOINS_ARGUMENTS = re.compile(r"(.*/)?(eval|parallel|pdsh|ssh|watch)")
_BUILTIN = re.compile(
    r"break|continue|declare|getopts|jobs|let|local|popd|pushd|read|readonly|return|shift|shopt|trap|type"
    r"|typeset|umask|unset"
)
_SIGNAL = re.compile(r"(?:SIG)?(HUP|INT|QUIT|TERM|USR1|USR2|1|2|3|15)")
_SIGNAL_NAMES = {"1": "HUP", "2": "INT", "3": "QUIT", "15": "TERM"}
# Bash reads `a[1|2]=x` as one word.
_OPEN_SUBSCRIPT = re.compile(r"\w+\[[^\]]*")
# How one character of a word's value is written inside each kind of quote.
_CHARACTER_IN_QUOTE = {
    "'": re.compile(r"(?s)."),
    '"': re.compile(r'(?s)\\[$`"\\\n]|(?P<expands>[$`])|.'),
    "": re.compile(r"(?s)\\.|(?P<expands>[$`*?\[{~(])|."),
}
_CASE_ITEM_ENDS = (";;", ";&", ";;&")
_LIST_ENDS = ("", ")", "}", "then", "elif", "else", "fi", "do", "done", "esac", *_CASE_ITEM_ENDS)
_COMPOUND_STARTS = ("(", "{", "[[", "if", "while", "until", "for", "select", "case")
_MAX_COMPOUND_DEPTH = 40
_MAX_SHELL_DEPTH = 4


def with_failing_pipes(words: Sequence[str], escape: Callable[[str], str] = str) -> tuple[str, ...]:
    """The command line, in which each pipeline has the exit code of its first program that failed.

    A program that ends because its reader has left does not count as failed. Text is only inserted, and
    ``escape`` is applied to each piece of it. A line that cannot be parsed with certainty stays as it is.

    >>> with_failing_pipes(["sh", "-c", "train | tee log"])[2].rpartition("/dev/null; ")[2].strip()
    '( am_pipeline 1 && :; ( am_stage 1 && :; ( train ) ) | tee log )'
    """
    if not any("|" in word for word in words):
        return tuple(words)
    result = list(words)
    for index in _rewritable_indexes(words):
        result[index] = _inserted(words[index], _insertions(words[index], depth=1), escape)
    return tuple(result)


def hidden_by_pipe(words: Sequence[str]) -> Iterator[str]:
    """The commands in this command line into which a program is piped, so that its exit code is lost.

    For the result of ``with_failing_pipes``, these are the ones that it could not rewrite.

    >>> list(hidden_by_pipe(["sh", "-c", "train | tee log"]))
    ['tee']
    """
    has_pipe = any("|" in word for word in words)
    return _readers(words, depth=1) if has_pipe else iter(())


def _readers(words: Sequence[str], depth: int) -> Iterator[str]:
    if depth > _MAX_SHELL_DEPTH or any(map(_HANDLES_PIPES_ITSELF.search, words)):
        return
    for _, index in script_indexes(words):
        line = _ParsedLine(words[index])
        for pipeline in line.pipelines:
            for writer, reader in pairwise(pipeline.stages):
                if writer.needs_watching:
                    yield reader.name
        for command in line.commands:
            yield from _readers([_UnquotedWord(word).value for word in command], depth + 1)


def _rewritable_indexes(words: Sequence[str]) -> Iterator[int]:
    if any(map(_HANDLES_PIPES_ITSELF.search, words)):
        return
    joined_from = next((i for i, word in enumerate(words) if _JOINS_ARGUMENTS.fullmatch(word)), len(words))
    for shell, index in script_indexes(words[:joined_from]):
        if shell not in _OTHER_SHELLS:
            yield index


def _command(words: Sequence[Token]) -> Command:
    return Command(words=[word.text for word in words])


@dataclass
class _Stage:
    """One command of a pipeline, simple or compound, with its redirections."""

    name: str
    start: int
    end: int
    holds_program: bool
    is_watched: bool
    """Whether it has been rewritten already."""
    pipe: str = ""
    """The operator after it, if it is not the last."""

    @property
    def needs_watching(self) -> bool:
        return bool(self.pipe) and self.holds_program and not self.is_watched


@dataclass
class _Pipeline:
    stages: list[_Stage]
    in_background: bool = False


class _UncertainError(Exception):
    """The line has a syntax error, or syntax that the parser does not know."""


class _ParsedLine:
    """The pipelines and simple commands of a line, outside its conditions and substitutions.

    Only the pipelines that hide a program's exit code are kept. Each method that reads a part of the
    grammar returns whether that part holds a program.
    """

    def __init__(self, line: str) -> None:
        tokenized = TokenizedLine(line)
        self.is_certain = tokenized.is_certain
        self.pipelines: list[_Pipeline] = []
        self.commands: list[list[Token]] = []
        self._line = line
        self._tokens = [*tokenized.tokens, Token(Kind.OPERATOR, "", len(line))]
        self._index = 0
        self._depth = 0
        self._function_holds_program: dict[str, bool] = {}
        try:
            self._list()
            if self._text:
                raise _UncertainError
        except _UncertainError:
            self.is_certain = False

    @property
    def _token(self) -> Token:
        return self._tokens[self._index]

    @property
    def _text(self) -> str:
        """The next token without line continuations. It is empty at the end of the line."""
        return self._token.text.replace("\\\n", "")

    def _take(self) -> Token:
        token = self._token
        if not token.text:
            raise _UncertainError
        self._index += 1
        return token

    def _take_word(self) -> Token:
        if self._token.kind is not Kind.WORD:
            raise _UncertainError
        return self._take()

    def _accept(self, *texts: str) -> bool:
        if self._text not in texts:
            return False
        self._take()
        return True

    def _expect(self, text: str) -> None:
        if not self._accept(text):
            raise _UncertainError

    def _skip_newlines(self) -> None:
        while self._accept("\n"):
            pass

    def _list(self) -> bool:
        holds_program = False
        self._skip_newlines()
        while self._text not in _LIST_ENDS:
            first = len(self.pipelines)
            holds_program |= self._and_or()
            if self._text == "&":
                for pipeline in self.pipelines[first:]:
                    pipeline.in_background = True
            if not self._accept(";", "&", "\n"):
                break
            self._skip_newlines()
        return holds_program

    def _body(self) -> bool:
        """Reads a list that must not be empty."""
        self._skip_newlines()
        if self._text in _LIST_ENDS:
            raise _UncertainError
        return self._list()

    def _condition(self) -> None:
        pipeline_count = len(self.pipelines)
        command_count = len(self.commands)
        self._body()
        del self.pipelines[pipeline_count:]
        del self.commands[command_count:]

    def _and_or(self) -> bool:
        holds_program = self._pipeline()
        while self._accept("&&", "||"):
            self._skip_newlines()
            holds_program |= self._pipeline()
        return holds_program

    def _pipeline(self) -> bool:
        self._accept("!")
        stages = [self._stage()]
        while self._text in PIPES:
            stages[-1].pipe = self._take().text
            self._skip_newlines()
            if self._text == "time":
                # Here it is a program. At the start of our subshell, bash would take it for its keyword.
                self.is_certain = False
            stages.append(self._stage())
        if any(stage.needs_watching for stage in stages):
            self.pipelines.append(_Pipeline(stages))
        return any(stage.holds_program for stage in stages)

    def _stage(self) -> _Stage:
        start = self._token.start
        if self._accept("time"):
            self._accept("-p")
        name = self._text
        if name in (*_LIST_ENDS, "!", "alias", "coproc"):
            raise _UncertainError
        if name in _COMPOUND_STARTS:
            holds_program = self._compound()
        elif self._accept("function") or self._tokens[self._index + 1].text == "(":
            self._function()
            holds_program = False
        else:
            command = self._simple_command()
            name = command.name
            is_program = command.is_program and not _BUILTIN.fullmatch(name)
            holds_program = self._function_holds_program.get(name, is_program)
        end = self._tokens[self._index - 1].end
        is_watched = bool(_WATCHED_STAGE.match(self._line, start))
        return _Stage(name, start, end, holds_program, is_watched)

    def _simple_command(self) -> Command:
        if self._token.kind is Kind.OPERATOR or _OPEN_SUBSCRIPT.fullmatch(self._text):
            raise _UncertainError
        words = []
        self._redirections()
        while self._token.kind is Kind.WORD:
            words.append(self._take())
            self._redirections()
        self.commands.append(words)
        return _command(words)

    def _redirections(self) -> None:
        while self._token.kind is Kind.REDIRECTION:
            self._take()
            self._take_word()

    def _function(self) -> None:
        name = self._take_word().text
        if self._accept("("):
            self._expect(")")
        self._skip_newlines()
        self._function_holds_program[name] = self._compound()

    def _compound(self) -> bool:
        readers = {
            "(": self._subshell,
            "{": self._group,
            "[[": self._test,
            "if": self._if,
            "while": self._while,
            "until": self._while,
            "for": self._for,
            "select": self._for,
            "case": self._case,
        }
        read = readers.get(self._text)
        if read is None or self._depth == _MAX_COMPOUND_DEPTH:
            raise _UncertainError
        self._take()
        self._depth += 1
        holds_program = read()
        self._depth -= 1
        self._redirections()
        return holds_program

    def _subshell(self) -> bool:
        if self._line.startswith("((", self._tokens[self._index - 1].start):
            self._arithmetic()
            return False
        holds_program = self._body()
        self._expect(")")
        return holds_program

    def _arithmetic(self) -> None:
        """Reads ``(( ... ))`` from its second bracket."""
        self._expect("(")
        open_brackets = 1
        while open_brackets:
            text = self._take().text
            if text == "(":
                open_brackets += 1
            elif text == ")":
                open_brackets -= 1
        self._expect(")")

    def _group(self) -> bool:
        holds_program = self._body()
        self._expect("}")
        return holds_program

    def _test(self) -> bool:
        while not self._accept("]]"):
            self._take()
        return False

    def _if(self) -> bool:
        holds_program = self._branch()
        while self._accept("elif"):
            holds_program |= self._branch()
        if self._accept("else"):
            holds_program |= self._body()
        self._expect("fi")
        return holds_program

    def _branch(self) -> bool:
        self._condition()
        self._expect("then")
        return self._body()

    def _while(self) -> bool:
        self._condition()
        return self._loop_body()

    def _for(self) -> bool:
        if self._accept("("):
            self._arithmetic()
        else:
            self._take_word()
            self._skip_newlines()
            if self._accept("in"):
                while self._token.kind is Kind.WORD:
                    self._take()
        self._accept(";")
        self._skip_newlines()
        return self._loop_body()

    def _loop_body(self) -> bool:
        self._expect("do")
        holds_program = self._body()
        self._expect("done")
        return holds_program

    def _case(self) -> bool:
        self._take_word()
        self._skip_newlines()
        self._expect("in")
        self._skip_newlines()
        holds_program = False
        while self._text != "esac":
            self._patterns()
            holds_program |= self._list()
            if not self._accept(*_CASE_ITEM_ENDS):
                break
            self._skip_newlines()
        self._expect("esac")
        return holds_program

    def _patterns(self) -> None:
        self._accept("(")
        self._take_word()
        while self._accept("|"):
            self._take_word()
        self._expect(")")


@dataclass(frozen=True)
class _Insertion:
    at: int
    text: str


@dataclass(frozen=True)
class _Place:
    """A position inside a word, with the quote that is open there."""

    at: int
    quote: str

    def insertion(self, text: str) -> _Insertion:
        """The insertion that adds ``text`` to the word's value."""
        if self.quote == '"':
            text = re.sub(r'([$"`\\])', r"\\\1", text)
        elif self.quote == "'":
            text = text.replace("'", r"'\''")
        else:
            text = shlex.quote(text)
        return _Insertion(self.at, text)


class _UnquotedWord:
    """A word without its quotes, and where each of its characters is written in the line."""

    def __init__(self, word: Token) -> None:
        self.is_literal = True
        """Whether the shell expands nothing in it."""
        self.places: list[_Place] = []
        """The place before each character, and then the place after the last."""
        characters = []
        at = word.start
        end = _Place(at, "")
        for piece in pieces(word.text):
            quote = piece[0] if piece[0] in "'\"" else ""
            for written in _CHARACTER_IN_QUOTE[quote].finditer(piece, len(quote), len(piece) - len(quote)):
                if written.lastgroup == "expands":
                    self.is_literal = False
                if written[0] != "\\\n":
                    characters.append(written[0][-1])
                    self.places.append(_Place(at + written.start(), quote))
                    end = _Place(at + written.end(), quote)
            at += len(piece)
        self.places.append(end)
        self.value = "".join(characters)


def _insertions(line: str, depth: int) -> list[_Insertion]:
    """All that must be inserted into the line, from left to right."""
    if depth > _MAX_SHELL_DEPTH or _CANNOT_BE_REWRITTEN.search(line):
        return []
    parsed = _ParsedLine(line)
    if not parsed.is_certain:
        return []
    insertions: list[_Insertion] = []
    for command in parsed.commands:
        insertions += _nested_insertions(command, depth)
    if parsed.pipelines:
        signals = _caught_signals(parsed.commands)
        insertions.append(_Insertion(0, _definitions(signals)))
        numbers = count(1)
        for pipeline in parsed.pipelines:
            # A background pipeline must still end on `kill $!`.
            holds_signals = bool(signals) and not pipeline.in_background
            insertions += _pipeline_insertions(pipeline, numbers, holds_signals)
    # The sort is stable, so insertions at one position keep the order in which they were made.
    return sorted(insertions, key=lambda insertion: insertion.at)


def _nested_insertions(words: Sequence[Token], depth: int) -> Iterator[_Insertion]:
    """The insertions into the lines that this command gives to another shell."""
    if not _command(words).is_program:
        return
    unquoted = [_UnquotedWord(word) for word in words]
    for index in _rewritable_indexes([word.value for word in unquoted]):
        line = unquoted[index]
        if line.is_literal:
            for insertion in _insertions(line.value, depth + 1):
                yield line.places[insertion.at].insertion(insertion.text)


def _pipeline_insertions(
    pipeline: _Pipeline, numbers: Iterator[int], holds_signals: bool
) -> Iterator[_Insertion]:
    watched = {next(numbers): stage for stage in pipeline.stages if stage.needs_watching}
    right_to_left = " ".join(map(str, reversed(watched)))
    hold = "am_hold && :; " if holds_signals else ""
    # The first space keeps a bracket of the user's from forming `((` with this one.
    yield _Insertion(pipeline.stages[0].start, f" ( {hold}am_pipeline {right_to_left} && :; ")
    for number, stage in watched.items():
        yield _Insertion(stage.start, f"( {hold}am_stage {number} && :; ( ")
        # Bash applies the redirection that `|&` stands for after the command's own.
        redirection = " 2>&1" if stage.pipe == "|&" else ""
        yield _Insertion(stage.end, f"{redirection} ) )")
    yield _Insertion(pipeline.stages[-1].end, " )")


def _caught_signals(commands: Sequence[Sequence[Token]]) -> list[str]:
    """The signals for which the line sets a handler. Subshells inherit the ignored ones by themselves."""
    caught: set[str] = set()
    ignored: set[str] = set()
    for command in commands:
        words = [word.text for word in command if word.text != "--"]
        if len(words) < 3 or words[0] != "trap" or words[1] == "-":
            continue
        signals = ignored if words[1] in ("''", '""') else caught
        for word in words[2:]:
            if match := _SIGNAL.fullmatch(word.upper()):
                signals.add(_SIGNAL_NAMES.get(match[1], match[1]))
    return sorted(caught - ignored)


def _definitions(caught_signals: Sequence[str]) -> str:
    bodies: dict[str, Sequence[str]] = dict(_FUNCTION_BODIES)
    if caught_signals:
        # A shell that catches a signal goes on waiting for its programs, so our subshells must do so too.
        bodies["am_hold"] = ("am_before=$?", f"trap : {' '.join(caught_signals)}", 'return "$am_before"')
    # The redirection hides the functions' errors, and their commands under `set -x`.
    return "".join(f"{name}() {{ {'; '.join(body)}; }} 2>/dev/null; " for name, body in bodies.items())


def _inserted(line: str, insertions: Sequence[_Insertion], escape: Callable[[str], str]) -> str:
    parts = []
    copied_to = 0
    for insertion in insertions:
        parts.append(line[copied_to : insertion.at])
        parts.append(escape(insertion.text))
        copied_to = insertion.at
    parts.append(line[copied_to:])
    return "".join(parts)
