"""The folders and files that a cluster would mount into one pod."""

from dataclasses import dataclass
from pathlib import Path

from airflow_mpi_provider.agent.job import Job
from airflow_mpi_provider.job.agent_files import AGENT_PACKAGE, SCRIPTS
from airflow_mpi_provider.job.script_settings import Settings, settings_text
from airflow_mpi_provider.local.job_folder import write_file


@dataclass(frozen=True)
class PodFolder:
    """Nothing exists until `create`."""

    path: Path

    @property
    def scripts(self) -> Path:
        return self.path / "scripts"

    @property
    def run(self) -> Path:
        return self.path / "run"

    @property
    def log(self) -> Path:
        return self.path / "log"

    @property
    def agent_settings(self) -> Path:
        return self.scripts / "agent.json"

    @property
    def events(self) -> Path:
        """The lead's latest, which in a cluster its second container prints."""
        return self.run / "state"

    @property
    def torchrun_rank_script(self) -> Path:
        return self.scripts / "torchrun_rank.sh"

    @property
    def _termination_log(self) -> Path:
        return self.path / "termination-log"

    def create(self, job: Job, settings: Settings) -> None:
        """The job and the settings are completed with this pod's paths."""
        termination_log = str(self._termination_log)
        job = job._replace(scripts=str(self.scripts), folder=str(self.run), termination_log=termination_log)
        settings = {**settings, "run": str(self.run), "termination_log": termination_log}
        self.run.mkdir(parents=True)
        self._termination_log.touch()
        for name, text in SCRIPTS.items():
            write_file(self.scripts / name, text, executable=True)
        write_file(self.torchrun_rank_script, SCRIPTS["rank.sh"], executable=True)
        write_file(self.scripts / "settings.sh", settings_text(settings))
        write_file(self.agent_settings, job.to_json())
        _link_agent(self.scripts / "agent.zip")

    def termination_message(self) -> str:
        try:
            return self._termination_log.read_text(errors="replace")
        except OSError:
            return ""


def _link_agent(program: Path) -> None:
    """Python runs a folder as it runs an archive, but need not compile the modules again at each start."""
    program.mkdir()
    (program / "__main__.py").symlink_to(AGENT_PACKAGE / "__main__.py")
    (program / "agent").symlink_to(AGENT_PACKAGE)
