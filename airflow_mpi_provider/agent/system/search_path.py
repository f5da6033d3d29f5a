"""Finding a program. ``shutil.which`` would load three compression libraries into every agent."""

from __future__ import annotations

import os


def find_program(name: str, search_path: str) -> str | None:
    paths = (os.path.abspath(os.path.join(folder, name)) for folder in search_path.split(os.pathsep))
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)
