"""The parts of a raw pod template that rendering reads. The API server checks the rest."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ConfigDict, model_validator
from typing_extensions import Self

from airflow_mpi_provider.job.spec.quantities import Quantity, plausible
from airflow_mpi_provider.job.spec.values import (
    Annotations,
    Count,
    DnsLabel,
    Image,
    Labels,
    Raw,
    Text,
    Value,
    Whole,
)


def _argument_list(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError(
            'must be a list, not a string: write ["mpirun", "-n", "2", …], or ["sh", "-c", "the line"]'
        )
    return value


_Words = Annotated[list[Text], BeforeValidator(_argument_list)]


class _Open(Value):
    model_config = ConfigDict(extra="allow")


class Named(_Open):
    name: Text


class _Variable(Named):
    value: Text = ""


class VolumeMount(Named):
    mountPath: Text


class _Port(_Open):
    containerPort: Count


class _Resources(Value):
    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}
    claims: list[Raw] = []

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        # A pod still runs with a tiny memory request or a huge CPU limit, so those are not refused.
        plausible("memory", self.limits.get("memory", "0"))
        # Kubernetes takes a limit for the request, where there is none.
        requests = self.limits | self.requests
        plausible("cpu", requests.get("cpu", "0"))
        return self


class Container(_Open):
    name: DnsLabel | None = None
    image: Image | None = None
    command: _Words = []
    args: _Words = []
    env: list[_Variable] = []
    envFrom: list[Raw] = []
    ports: list[_Port] = []
    volumeMounts: list[VolumeMount] = []
    resources: _Resources | None = None
    securityContext: Raw = {}
    lifecycle: Raw = {}


class _Expression(_Open):
    key: Text = ""
    operator: Text = ""
    values: list[Any] = []


class _Term(_Open):
    matchExpressions: list[_Expression] = []


class _Required(_Open):
    nodeSelectorTerms: list[_Term] = []


class _Preferred(_Open):
    preference: _Term | None = None


class _NodeAffinity(_Open):
    requiredDuringSchedulingIgnoredDuringExecution: _Required | None = None
    preferredDuringSchedulingIgnoredDuringExecution: list[_Preferred] = []


class Affinity(_Open):
    nodeAffinity: _NodeAffinity | None = None


class PodSpec(_Open):
    containers: list[Container] = []
    initContainers: list[Container] = []
    volumes: list[Named] = []
    tolerations: list[Raw] = []
    imagePullSecrets: list[Raw] = []
    nodeSelector: dict[str, Text] = {}
    affinity: Affinity | None = None
    securityContext: Raw = {}
    dnsConfig: Raw = {}
    terminationGracePeriodSeconds: Whole = 30


class Metadata(Value):
    name: Text = ""
    generateName: Text = ""
    namespace: DnsLabel | None = None
    labels: Labels = {}
    annotations: Annotations = {}
    creationTimestamp: Any = None


class Template(Value):
    metadata: Metadata | None = None
    spec: PodSpec | None = None


def shaped_as(model: type[Value]) -> AfterValidator:
    """Check a dict against the model, and keep it a dict."""
    return AfterValidator(lambda data: model.model_validate(data).model_dump(exclude_unset=True))
