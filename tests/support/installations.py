"""Airflow as a user has it, outside the checkout, and our wheel installed into it with plain pip."""

import sys
from pathlib import Path

import pytest

from sandbox.layout import CHECKOUT
from sandbox.system import run
from tests.support.programs import from_conda

# Each supported Airflow, oldest first, and the Python that the tests install it on.
PYTHONS = {"3.0.6": "3.10", "3.1.8": "3.13", "3.2.1": "3.12", "3.3.1": "3.14", "3.4.1": "3.14"}
UV = CHECKOUT / ".venv/bin/uv"


@pytest.fixture(scope="session")
def distributions(run_folder, once):
    """``wheel`` and ``sdist`` → file. The wheel is built from the sdist."""
    folder = run_folder / "dist"
    once("distributions", lambda: run(UV, "build", "--python", sys.executable, "--out-dir", folder, CHECKOUT))
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


def constraints(version):
    """Airflow's own constraints file if it lies beside the checkout, or else our few pins."""
    name = f"constraints/airflow-{version}.txt"
    own = CHECKOUT.parent / "shared/upstream" / name
    return own if own.exists() else CHECKOUT / "sandbox" / name


class Installation:
    """A new virtual environment with Airflow, and without this package."""

    def __init__(self, folder, version, extras="cncf.kubernetes", pins=()):
        self.folder, self.extras = folder, extras
        self.python, self.airflow = folder / "bin/python", folder / "bin/airflow"
        run(UV, "venv", "--python", from_conda(f"python={PYTHONS[version]}") / "python", folder)
        self.install_airflow(version, *pins)

    def install_airflow(self, version, *pins):
        self.version = version
        wanted = (f"apache-airflow[{self.extras}]=={version}", "asyncpg", "psycopg2-binary", "pip", *pins)
        run(UV, "pip", "install", "--python", self.python, "-c", constraints(version), *wanted)

    def pip(self, *arguments):
        return run(self.python, "-m", "pip", *arguments, cwd=self.folder)

    def add(self, target):
        """Install as docs/install.md says, and check that no installed package changes."""
        before = set(self.pip("freeze").splitlines())
        self.pip("install", f"apache-airflow=={self.version}", target, "-c", constraints(self.version))
        assert before - set(self.pip("freeze").splitlines()) == set()
        self.pip("check")
        where = "import airflow_mpi_provider as package; print(package.__file__)"
        assert Path(run(self.python, "-c", where, cwd=self.folder).strip()).is_relative_to(self.folder)
        return self
