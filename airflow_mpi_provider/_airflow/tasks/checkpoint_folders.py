"""Which folders a task instance's job gets as ``/checkpoints`` and ``/previous``."""

from collections.abc import Callable, Sequence
from typing import Literal

from airflow.sdk import Context

from airflow_mpi_provider._airflow.compat import store, xcom
from airflow_mpi_provider._airflow.compat.task_state import successes, task_key
from airflow_mpi_provider.job.spec.checkpoints import Checkpoints
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.training import training_digest
from airflow_mpi_provider.job.stored.tracking import Folder, Stored, TaskKey, new_job_id

_KEY = "airflow-mpi-checkpoints"


class Site(Stored):
    """Where a claim's name means one and the same volume."""

    is_local: bool = False
    kubernetes_conn_id: str | None = None
    namespace: str | None = None


class Success(Stored):
    """A task instance that has succeeded leaves this in XCom, for later runs."""

    version: Literal[1] = 1
    task: TaskKey
    at: float
    """The run's logical date, or else its ``run_after``, as a Unix time."""
    site: Site
    folder: Folder

    @property
    def order(self) -> tuple[float, int]:
        return self.at, self.task.loop_pass.iteration if self.task.loop_pass else 0


class Choice(Stored):
    """The folders of a task instance's latest job. It outlasts retries and clears."""

    version: Literal[1] = 1
    job_id: str
    training: str
    """The training's digest."""
    other_trainings: tuple[str, ...] = ()
    """Those of the other alternatives that have used the folder."""
    site: Site
    root: Folder
    """The folder that ``checkpoints`` names."""
    folder: Folder
    previous: Folder | None = None
    has_chosen_previous: bool = False
    has_succeeded: bool = False
    elsewhere: tuple["Choice", ...] = ()
    """The folders that other alternatives have had on other volumes. A retry may come back to them."""

    @property
    def trainings(self) -> set[str]:
        return {self.training, *self.other_trainings}


class CheckpointFolders:
    def __init__(
        self,
        context: Context,
        spec: JobSpec,
        alternatives: Sequence[JobSpec],
        site: Site,
        info: Callable[[str], None],
    ) -> None:
        """:param alternatives: the specs of all of the task's alternatives, of which ``spec`` is one."""
        assert spec.checkpoints is not None
        self._context = context
        self._task = task_key(context["ti"])
        self._checkpoints: Checkpoints = spec.checkpoints
        self._training = training_digest(spec)
        self._trainings = {training_digest(each) for each in alternatives if each is not spec} | {
            self._training
        }
        self._roots = {each.checkpoints.root for each in alternatives if each.checkpoints}
        self._has_alternatives = len(alternatives) > 1
        self._site = site
        self._info = info

    def choose(self, job_id: str, *, is_restart: bool) -> Choice:
        """Decide, and store the decision before a job can depend on it."""
        known = self._known(job_id)
        earlier = next(filter(self._is_on_this_volume, known), None)
        elsewhere = [each for each in known if each is not earlier and self._is_of_use(each, job_id)]
        # Unless another alternative has it, the log names the folder on a volume that the task has left.
        earlier = earlier or next((each for each in known if each not in elsewhere), None)
        if earlier is None:
            choice = self._new(job_id)
            self._info(f"Checkpoints go to the new folder {choice.folder}.")
        elif reason := self._reason_to_leave(earlier, job_id, is_restart=is_restart):
            choice = self._new(job_id)
            self._info(
                f"Checkpoints go to the new folder {choice.folder}, since {reason}. "
                f"The old folder stays as it is: {earlier.folder}."
            )
        else:
            choice = self._kept(earlier, job_id)
            self._info(
                f"Checkpoints stay in the folder {choice.folder}, {self._why_kept(earlier, is_restart)}."
            )
        choice = self._with_previous(choice).model_copy(update={"elsewhere": tuple(elsewhere)})
        _save(self._context, choice)
        return choice

    def _known(self, job_id: str) -> list[Choice]:
        """The folders that the task instance has had, with the latest first."""
        latest = _load(self._context)
        if latest is None:
            return []
        if self._context["ti"].try_number == 1 and latest.job_id != job_id:
            return []  # A deleted DAG run of the same id has left it.
        shared = {"elsewhere": (), "has_succeeded": latest.has_succeeded}
        return [each.model_copy(update=shared) for each in (latest, *latest.elsewhere)]

    def _is_on_this_volume(self, choice: Choice) -> bool:
        return (choice.site, choice.root) == (self._site, self._checkpoints.root)

    def _is_of_use(self, choice: Choice, job_id: str) -> bool:
        """Whether another alternative could go on in this folder."""
        is_finished = choice.has_succeeded and choice.job_id != job_id
        may_resume = choice.trainings <= self._trainings or self._checkpoints.resume == "always"
        return self._has_alternatives and choice.root in self._roots and may_resume and not is_finished

    def _reason_to_leave(self, earlier: Choice, job_id: str, *, is_restart: bool) -> str | None:
        if not self._is_on_this_volume(earlier):
            return "the task names another volume now"
        if earlier.has_succeeded and earlier.job_id != job_id:
            return "the task had succeeded before it was cleared"
        if earlier.trainings <= self._trainings or is_restart or self._checkpoints.resume == "always":
            return None
        return (
            "the task's image, command, arguments, variables, files, code or function have changed "
            '(checkpoints.resume="always" keeps the folder through such a change)'
        )

    def _why_kept(self, earlier: Choice, is_restart: bool) -> str:
        if earlier.trainings <= self._trainings:
            return "since the training is the same"
        if is_restart:
            return "as after any restart, although the task has changed since the job began"
        return 'although the training has changed, since checkpoints.resume is "always"'

    def _new(self, job_id: str) -> Choice:
        return Choice(
            job_id=job_id,
            training=self._training,
            site=self._site,
            root=self._checkpoints.root,
            folder=self._checkpoints.new_folder(self._task, new_job_id()),
        )

    def _kept(self, earlier: Choice, job_id: str) -> Choice:
        change = {
            "job_id": job_id,
            "training": self._training,
            "other_trainings": tuple(sorted(earlier.trainings & self._trainings - {self._training})),
            "has_chosen_previous": earlier.has_chosen_previous and earlier.job_id == job_id,
            "has_succeeded": False,
        }
        return earlier.model_copy(update=change)

    def _with_previous(self, choice: Choice) -> Choice:
        if not self._checkpoints.previous:
            return choice.model_copy(update={"previous": None, "has_chosen_previous": False})
        previous = choice.previous if choice.has_chosen_previous else self._find_previous()
        if previous:
            self._info(f"/previous is {previous}.")
        else:
            self._info(
                "/previous is empty, since no earlier run of this task had succeeded with checkpoints."
            )
        return choice.model_copy(update={"previous": previous, "has_chosen_previous": True})

    def _find_previous(self) -> Folder | None:
        now = _run_time(self._context)
        values = xcom.of_earlier_runs(self._task, _success_key(self._task))
        earlier = [each for each in map(Success.model_validate, values) if each.at < now]
        earlier.sort(key=lambda each: each.order, reverse=True)
        by_run: dict[str, Success] = {}
        for success in earlier:
            by_run.setdefault(success.task.run_id, success)
        # A task that has been cleared or marked as failed still has its XComs.
        for run_id in successes(self._task, list(by_run)):
            success = by_run[run_id]
            if success.site == self._site:
                return success.folder
            self._info(f"The run {run_id} is passed over, since its checkpoints cannot be mounted from here.")
        return None


def note_success(context: Context, folder: Folder) -> None:
    """Offer the folder to later runs, and see that a clear leaves it as it is."""
    choice = _load(context)
    if choice is None:
        return
    _save(context, choice.model_copy(update={"has_succeeded": True}))
    task = task_key(context["ti"])
    success = Success(task=task, at=_run_time(context), site=choice.site, folder=folder)
    xcom.push_for_page(task, _success_key(task), success.model_dump(mode="json"))


def _success_key(task: TaskKey) -> str:
    """Airflow gives a key's values of all map indexes together."""
    return xcom.CHECKPOINTS if task.map_index < 0 else f"{xcom.CHECKPOINTS}_{task.map_index}"


def _run_time(context: Context) -> float:
    run = context["dag_run"]
    return float((run.logical_date or run.run_after).timestamp())


def _load(context: Context) -> Choice | None:
    stored = store.read_through_clears(context, _KEY)
    return Choice.model_validate_json(stored) if stored else None


def _save(context: Context, choice: Choice) -> None:
    store.write_through_clears(context, _KEY, choice.model_dump_json())
