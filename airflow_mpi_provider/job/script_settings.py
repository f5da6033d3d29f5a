"""The ``am_*`` variables of the start-up scripts, as far as every back end writes them alike."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence

from airflow_mpi_provider.agent.preparation.requirement_lines import reference_in
from airflow_mpi_provider.job import trackers
from airflow_mpi_provider.job.launch_plan import Mpirun
from airflow_mpi_provider.job.spec.command_line import routes_output
from airflow_mpi_provider.job.spec.job import JobSpec, MpirunSpec
from airflow_mpi_provider.job.spec.pipelines import with_failing_pipes
from airflow_mpi_provider.job.spec.shell_line import first_script, modules_run

Settings = Mapping[str, str | int | bool]
"""By the variables' names without ``am_``."""

_CODE_FOLDER = re.compile(r"(?<![\w-])code(?![\w.-])")
_FINDS_MODULES_ITSELF = re.compile(r"\bcd\s|\bPYTHONPATH\b")


def setup_settings(spec: JobSpec, code_folder: str, *, starts_in_root: bool) -> Settings:
    """What start.sh and prepare.sh do before the program starts.

    :param starts_in_root: the working folder is the pod's ``/``.
    """
    line = spec.program or spec.line(spec.groups()[0])
    references = filter(None, map(reference_in, spec.requirements))
    return {
        "shell": spec.shell,
        "setup": spec.setup or "",
        "code_folder": code_folder if spec.code else "",
        "code_script": first_script(line),
        "code_modules": " ".join(_modules_to_start_in_code(spec, line)),
        "code_links": spec.working_dir is None and starts_in_root,
        "installs_code": any(each.is_project or each.is_file_of_lines for each in references),
        "wandb_run": trackers.gets_wandb_run(spec),
        "own_runs": trackers.source_with_own_runs(spec),
    }


def _modules_to_start_in_code(spec: JobSpec, line: Sequence[str]) -> list[str]:
    """The command starts in the code's folder if one of these modules is found only in its ``src``.

    A job that finds its own way into the code relies on the working folder, and so has none.
    """
    if spec.code is None:
        return []
    variables = {name: each.value for group in spec.groups() for name, each in group.env_vars.items()}
    texts = [*line, spec.setup or "", *spec.requirements, *filter(None, variables.values())]
    if any(map(_CODE_FOLDER.search, texts)):
        return []
    if any(map(_FINDS_MODULES_ITSELF.search, [*line, spec.setup or "", *variables])):
        return []
    return modules_run(line)


def rank_settings(spec: MpirunSpec, mpirun: Mpirun) -> Settings:
    """What rank.sh runs for each rank of our own mpirun line."""
    program = with_failing_pipes(mpirun.rank_program)
    return {"program": shlex.join(program), "raw_output": routes_output(spec.mpirun_args)}


def settings_text(settings: Settings, quote: Callable[[str], str] = shlex.quote) -> str:
    """The contents of settings.sh.

    >>> settings_text({"setup": "cd /app", "grace": 3, "events": False})
    "am_setup='cd /app'\\nam_grace=3\\nam_events=\\n"

    :param quote: makes one shell word of a text.
    """

    def word(value: str | int | bool) -> str:
        if isinstance(value, bool):
            return "1" if value else ""
        return quote(value) if isinstance(value, str) else str(value)

    return "".join(f"am_{name}={word(value)}\n" for name, value in settings.items())
