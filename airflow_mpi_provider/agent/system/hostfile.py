"""The hostfile of a job whose pods are replaced by ones with other host names."""

from __future__ import annotations

import os
import re
from typing import Mapping

_HOST = re.compile(r"^[^.: \n]+", re.MULTILINE)


def rewrite(first: str, path: str, renamed: Mapping[str, str]) -> None:
    """:param first: the hostfile with which the job was made."""
    with open(first) as file:
        text = _HOST.sub(lambda host: renamed.get(host[0], host[0]), file.read())
    with open(path) as file:
        if file.read() == text:
            return
    with open(f"{path}.new", "w") as file:
        file.write(text)
    os.replace(f"{path}.new", path)
