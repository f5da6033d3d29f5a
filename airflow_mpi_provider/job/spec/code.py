"""``code``: a repository that pods fetch, or a local folder that is sent to them."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, PrivateAttr, ValidationInfo, model_validator
from typing_extensions import Self

from airflow_mpi_provider.job.spec.code_archive import CodeArchive, Limit, Survey
from airflow_mpi_provider.job.spec.code_folder import CodeFolder
from airflow_mpi_provider.job.spec.files import given_path, largest
from airflow_mpi_provider.job.spec.pod_options import as_list, one_of
from airflow_mpi_provider.job.spec.values import Filled, Image, ObjectName, Text, Value, matching

_WITHOUT_STORE = Limit(files=5000, size=20 * 2**20)
_WITH_STORE = Limit(files=200_000, size=2 * 2**30)
_LEAVE_OUT = "leave files out with code.exclude, and put them in the image or on a mount"
USE_A_STORE = (
    'name object storage for it in code.store or in the setting [mpi] code_store, as in "s3://CONNECTION@'
    f'BUCKET/code"; or {_LEAVE_OUT}'
)

_NoOption = Annotated[Text, matching(r"[^-\s][^\r\n]*", 2000, "one line that does not start with a hyphen")]


def _pattern(text: str) -> str:
    if re.search(r"\\[\w*.]|\\$", text):
        raise ValueError(f"`{text:.80}` has a backslash; separate folders with /")
    if ".." in text.split("/"):
        raise ValueError(f"`{text:.80}` leads out of the folder; patterns are relative to code.path")
    return re.sub(r"^(!?)\./", r"\1/", text.strip())


def _url_of_path(value: Any) -> Any:
    """An ``ObjectStoragePath`` as a URL. In some versions of Airflow, its text lacks the connection."""
    if not hasattr(value, "conn_id"):
        return value
    connection = f"{value.conn_id}@" if value.conn_id else ""
    return f"{value.protocol}://{connection}{value.path.lstrip('/')}"


def _store_url(text: str) -> str:
    """No message quotes the URL, which may hold a password."""
    url = urlsplit(text.strip())
    if ":" in text.partition("://")[2].rpartition("@")[0] or url.query:
        raise ValueError(
            "the store's URL holds a login or options. Keep those in an Airflow connection, and write "
            '"s3://CONNECTION@BUCKET/FOLDER"'
        )
    if not url.scheme or not url.hostname or url.fragment or url.scheme in ("file", "local", "http", "https"):
        raise ValueError(
            'the store must be a bucket in object storage, as in "s3://CONNECTION@BUCKET/FOLDER"'
        )
    return url.geturl().rstrip("/")


_FromPath = BeforeValidator(_url_of_path, json_schema_input_type=str)
_Patterns = Annotated[
    tuple[Annotated[Text, matching(r".*\S.*", 1000, "one gitignore pattern"), AfterValidator(_pattern)], ...],
    as_list,
]


class CodeReader:
    """Reads local folders, each only once, and knows where large ones go unless a task says."""

    def __init__(self, default_store: Callable[[], str | None] = lambda: None) -> None:
        """:param default_store: is asked only about large code, since it may have to import Airflow."""
        self._default_store = default_store
        self._archives: dict[tuple[Path, tuple[str, ...], tuple[str, ...]], CodeArchive] = {}

    def store_of(self, code: "Code") -> str | None:
        if code.store:
            return code.store
        default = self._default_store()
        try:
            return _store_url(default) if default else None
        except ValueError as error:
            raise ValueError(f"in the setting [mpi] code_store, {error}") from None

    def read(self, folder: Path, code: "Code", *, is_local: bool) -> CodeArchive:
        """:raises ValueError: before any file is opened, if the folder is past the limit that applies."""
        key = (folder.resolve(), code.exclude, code.include)
        known = self._archives.get(key)
        selection = CodeFolder(*key)
        survey = known.survey if known else Survey(selection)
        survey.extend(_WITHOUT_STORE.files)
        if survey.left_out and not survey.counts:
            raise ValueError(
                f".gitignore files or exclude leave out all of {folder}; name what the job needs in include"
            )
        may_be_small = survey.is_within(_WITHOUT_STORE)
        if not (may_be_small or is_local or self.store_of(code)):
            raise ValueError(_too_large(folder, survey, _WITHOUT_STORE, USE_A_STORE))
        if known:
            return known
        survey.extend(_WITH_STORE.files)
        if not survey.is_within(_WITH_STORE):
            raise ValueError(_too_large(folder, survey, _WITH_STORE, _LEAVE_OUT))
        self._archives[key] = CodeArchive(selection, survey, may_be_small=may_be_small)
        return self._archives[key]


class Code(Value):
    git: _NoOption | None = None
    ref: _NoOption | None = None
    secret: ObjectName | None = None
    rsync: _NoOption | None = None
    path: Filled | None = None
    exclude: _Patterns = ()
    include: _Patterns = ()
    store: Annotated[Text, _FromPath, AfterValidator(_store_url)] | None = None
    image: Image | None = None
    _folder: Path | None = PrivateAttr(None)
    _archive: CodeArchive | None = PrivateAttr(None)
    _reader: CodeReader = PrivateAttr()

    @model_validator(mode="after")
    def _read(self, info: ValidationInfo) -> Self:
        one_of(self, "git", "rsync", "path")
        if self.git is None and (self.ref or self.secret):
            raise ValueError("ref and secret go with git")
        if self.path is None and (self.exclude or self.include or self.store):
            raise ValueError("exclude, include and store go with path")
        if self.git and _holds_login(self.git):
            raise ValueError("the URL holds a login, which anyone who can list pods would see; use secret")
        context = info.context or {}
        self._reader = context.get("code_reader") or CodeReader()
        if self.path is None:
            return self
        folder = given_path(self.path, info)
        try:
            if not folder.is_dir():
                raise ValueError(f"there is no folder at {folder}; paths are relative to the DAG or job file")
            self._archive = self._reader.read(folder, self, is_local=context.get("is_local", False))
        except OSError as error:
            raise ValueError(f"{error!s:.300}") from None
        self._folder = folder.absolute()
        return self

    @property
    def folder(self) -> Path | None:
        """The local folder that ``path`` names."""
        return self._folder

    @property
    def archive(self) -> CodeArchive | None:
        """For ``path``, the folder's files."""
        return self._archive

    def sends(self, name: str) -> bool:
        """Whether the local folder's archive has this file, or a file in this folder."""
        return self._archive is not None and self._archive.folder.sends(name)

    def url_in_store(self) -> str | None:
        """Where the archive goes if no Secret can hold it. None if there is no store.

        :raises ValueError: if the setting that names the store is not valid.
        """
        if self._archive is None:
            return None
        store = self._reader.store_of(self)
        return store and f"{store}/{self._archive.sha256}.tar.gz"


def _holds_login(git_url: str) -> bool:
    """A user name alone is no secret in an SSH URL. In any other URL it may be a token."""
    url = urlsplit(git_url)
    if not url.username:
        return False
    return bool(url.password) or url.scheme != "ssh"


def largest_parts(survey: Survey) -> dict[str, int]:
    """The bytes of the largest files, and of the folder's own entries that are more than one file."""
    folders = {entry: size for entry, size in survey.sizes.items() if survey.counts[entry] > 1}
    return folders | survey.largest_files


def _too_large(folder: Path, survey: Survey, limit: Limit, remedy: str) -> str:
    if survey.counts.total() > limit.files:
        nested = {entry: count for entry, count in survey.counts.items() if count > 1}
        most = f". {largest(nested, 'files or more')}" if nested else ""
        return f"{folder} has more than {limit.files:,} files, the limit; {remedy}{most}"
    size = f"{limit.size // 2**20:,} MiB, the limit before compression"
    return f"{folder} holds more than {size}; {remedy}. {largest(largest_parts(survey))}"
