"""What can be said about a job's pods: for all of them, or for one role."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, model_validator
from typing_extensions import Self

from airflow_mpi_provider.job.spec.client_models import env_mapping
from airflow_mpi_provider.job.spec.pod_schema import Affinity, Named, Template, VolumeMount, shaped_as
from airflow_mpi_provider.job.spec.quantities import Resources, Size
from airflow_mpi_provider.job.spec.spelling import Written, numeric_value
from airflow_mpi_provider.job.spec.values import (
    Annotations,
    Filled,
    Image,
    Labels,
    LabelValue,
    ObjectName,
    ParsedLiteral,
    PodPath,
    QualifiedName,
    Raw,
    Seconds,
    Text,
    Value,
    any_case,
    as_in,
    as_text,
    bounded,
    matching,
    parse_literal,
)

_LONGEST_ARGUMENT = 128 * 1024
_FIELDS = ("password", "login", "host", "port", "schema", "uri", "extra")
_OF_AIRFLOW = ({"connection", "field"}, {"connection"}, {"variable"})
"""A mapping names a source in Airflow only if it has exactly these keys. With more keys, it is a value."""
_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_TOLERATION = re.compile(rf"([\w./-]+)(?:=([\w.-]*))?(?::({'|'.join(_EFFECTS)})?)?(?:,(Equal|Exists))?")


def one_of(value: Value, *names: str) -> None:
    if sum(getattr(value, name) is not None for name in names) != 1:
        raise ValueError(f"give exactly one of {', '.join(names)}")


class Variable(Value):
    """Text, or where the cluster or Airflow finds it."""

    value: Text | None = None
    secret: ObjectName | None = None
    config_map: ObjectName | None = None
    key: Filled | None = None
    value_from: Annotated[Raw, as_in("V1EnvVarSource")] | None = None
    connection: Filled | None = None
    field: (
        Annotated[
            Text,
            matching(rf"{'|'.join(_FIELDS)}|extra\..+", 250, f"one of {', '.join(_FIELDS)} or extra.KEY"),
        ]
        | None
    ) = None
    variable: Filled | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.value is None:
            one_of(self, "secret", "config_map", "value_from", "connection", "variable")
            if (self.connection is None) != (self.field is None):
                raise ValueError('a connection goes with the "field" to read, such as password')
            if (self.secret or self.config_map) and self.key is None:
                raise ValueError('say which entry to read, with "key"')
        return self

    @property
    def in_airflow(self) -> str | None:
        """Names a connection's field or a Variable, as ``field:ID:NAME`` or ``variable:KEY``."""
        if self.connection:
            return f"field:{self.connection}:{self.field}"
        if self.variable:
            return f"variable:{self.variable}"
        return None

    @property
    def source(self) -> dict[str, Any] | None:
        """The ``valueFrom`` of a variable that is not plain text."""
        if self.secret:
            return {"secretKeyRef": {"name": self.secret, "key": self.key}}
        if self.config_map:
            return {"configMapKeyRef": {"name": self.config_map, "key": self.key}}
        return self.value_from


def _text_or_source(data: Any) -> Any:
    """Text stays text even where it spells a source: it may come from whoever triggered the run."""
    if isinstance(data, Variable):
        return data
    if isinstance(data, dict):
        keys = set(data)
        is_in_cluster = not keys.isdisjoint({"secret", "config_map", "key", "value_from"})
        if is_in_cluster or keys in _OF_AIRFLOW:
            return data
    return {"value": as_text(data)}


SubPath = Annotated[Text, matching(r"(?!/)(?!(.*/)?\.\.(/|$)).*", 4096, "a relative path")]


class Mount(Value):
    pvc: ObjectName | None = None
    host_path: PodPath | None = None
    secret: ObjectName | None = None
    config_map: ObjectName | None = None
    sub_path: SubPath | None = None
    read_only: bool = False

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        one_of(self, "pvc", "host_path", "secret", "config_map")
        return self


def _toleration(value: Any) -> Any:
    value = parse_literal(value)
    if not isinstance(value, str):
        return value
    if value.strip().lower() == "all":
        return {"operator": "Exists"}
    match = _TOLERATION.fullmatch(value.strip())
    if match is None:
        raise ValueError(f'write "all" or "key=value:effect", where effect is one of {", ".join(_EFFECTS)}')
    key, wanted, effect, operator = match.groups()
    if not operator:
        operator = "Exists" if wanted is None else "Equal"
    toleration = {"key": key, "operator": operator}
    if operator == "Equal" and wanted:
        toleration["value"] = wanted
    if effect:
        toleration["effect"] = effect
    return toleration


def _listed(value: Any) -> Any:
    value = parse_literal(value)
    return [value] if isinstance(value, str | int | dict | Written) else value


def _rdma(value: Any) -> Any:
    text = str(numeric_value(value)).strip().lower()
    if text == "true":
        return "rdma/hca"
    if text == "false":
        return None
    return value


def _unreserved(name: str) -> str:
    if name.startswith("AIRFLOW_MPI_"):
        raise ValueError("names that start with AIRFLOW_MPI_ are set for you; use another")
    return name


def _command(value: Any) -> Any:
    words = parse_literal(value)
    if isinstance(words, list | tuple):
        command: str | tuple[str, ...] = tuple(map(as_text, words))
    elif isinstance(value, bool):
        # YAML reads the program `true` as a boolean.
        command = str(value).lower()
    else:
        command = as_text(value).strip()
    if not command or not command[0]:
        raise ValueError("must not be empty")
    start = command if isinstance(command, str) else command[0]
    if re.match(r"[^ \t\n'\"#=]*\xa0", start):
        raise ValueError("has non-breaking spaces, as text copied from a web page does; replace them")
    if isinstance(command, str) and len(command) > _LONGEST_ARGUMENT:
        raise ValueError("is longer than 128 KiB, the most that Linux gives to a shell; put it in files")
    return command


def _secret_name(value: Any) -> Any:
    """A pod spec lists its pull secrets as ``{name: …}``, so that form is accepted too."""
    return value.get("name") if isinstance(value, dict) else value


def _variables(value: Any) -> Any:
    return env_mapping(bounded(parse_literal(value)))


as_list = BeforeValidator(_listed)
_Toleration = Annotated[
    Raw, as_in("V1Toleration"), BeforeValidator(_toleration, json_schema_input_type=dict[str, Any] | str)
]
_Tolerations = Annotated[tuple[_Toleration, ...], as_list]
_VariableName = Annotated[
    Text,
    matching(r"(?a)[-._a-zA-Z][-.\w]*", 253, "letters, digits and _, not starting with a digit"),
    AfterValidator(_unreserved),
]
_SecretName = Annotated[ObjectName, BeforeValidator(_secret_name)]

# In the mappings that merge by key, None removes what an earlier level has set.
_Variable = Annotated[
    Variable, BeforeValidator(_text_or_source, json_schema_input_type=Variable | str | float | bool)
]
Variables = Annotated[dict[_VariableName, _Variable | None], BeforeValidator(_variables)]
Mounts = Annotated[dict[PodPath, Mount | None], ParsedLiteral]
Command = Annotated[str | tuple[str, ...], BeforeValidator(_command, json_schema_input_type=str | list[Text])]
Arguments = Annotated[tuple[Text, ...], ParsedLiteral]


class PodOptions(Value):
    """The keys of ``pod``. None is "not set"."""

    node_name: ObjectName | None = None
    node_selector: Annotated[dict[QualifiedName, LabelValue], ParsedLiteral] | None = None
    affinity: Annotated[Raw, as_in("V1Affinity"), shaped_as(Affinity)] | None = None
    tolerations: _Tolerations | None = None
    priority_class_name: ObjectName | None = None
    service_account_name: ObjectName | None = None
    security_context: Annotated[Raw, as_in("V1PodSecurityContext")] | None = None
    container_security_context: Annotated[Raw, as_in("V1SecurityContext")] | None = None
    termination_grace_period: Seconds = None
    image_pull_policy: (
        Annotated[Literal["Always", "IfNotPresent", "Never"], any_case("Always", "IfNotPresent", "Never")]
        | None
    ) = None
    image_pull_secrets: Annotated[tuple[_SecretName, ...], as_list] | None = None
    env_from: Annotated[tuple[Annotated[Raw, as_in("V1EnvFromSource")], ...], as_list] | None = None
    volumes: Annotated[tuple[Annotated[Raw, as_in("V1Volume"), shaped_as(Named)], ...], as_list] | None = None
    volume_mounts: (
        Annotated[tuple[Annotated[Raw, as_in("V1VolumeMount"), shaped_as(VolumeMount)], ...], as_list] | None
    ) = None
    use_entrypoint: bool | None = None
    """Run the image's ENTRYPOINT first. It must end by running its arguments."""
    host_network: bool | None = None
    shm_size: Size | None = None
    rdma: Annotated[
        QualifiedName | None, BeforeValidator(_rdma, json_schema_input_type=bool | str | None)
    ] = None
    """The resource name of the RDMA device; ``true`` stands for ``rdma/hca``."""
    gpu_topology: bool | None = None
    template: Annotated[Raw, as_in("V1PodTemplateSpec"), shaped_as(Template)] | None = None


class Role(PodOptions):
    image: Image | None = None
    env_vars: Variables | None = None
    resources: Resources | None = None
    mounts: Mounts | None = None
    labels: Labels | None = None
    annotations: Annotations | None = None


class ProgramRole(Role):
    """A role that may run a command of its own."""

    command: Command | None = None
    args: Arguments | None = None
