"""The hostfile of a job whose pods are replaced by ones with other host names."""

from __future__ import annotations

import os
import re
from typing import Mapping

_LINE = re.compile(r"^(?P<host>[^.: \n]+)(?P<rest>.*\n?)", re.MULTILINE)


def rewrite(first: str, path: str, renamed: Mapping[str, str]) -> None:
    """:param first: the hostfile with which the job was made."""

    def current(line: re.Match[str]) -> str:
        host = renamed.get(line["host"], line["host"])
        return host + line["rest"] if host else ""

    with open(first) as file:
        text = _LINE.sub(current, file.read())
    with open(path) as file:
        if file.read() == text:
            return
    with open(f"{path}.new", "w") as file:
        file.write(text)
    os.replace(f"{path}.new", path)
