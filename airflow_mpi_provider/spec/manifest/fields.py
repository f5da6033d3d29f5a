"""The fields of each kind of manifest. A controller would ignore an unknown one, or wait for ever on a bad one."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from airflow_mpi_provider.spec.jobs import SetName
from airflow_mpi_provider.spec.pod import Annotations, Labels
from airflow_mpi_provider.spec.resources import Quantity
from airflow_mpi_provider.spec.values import (
    Count,
    DnsLabel,
    Image,
    PodPath,
    Raw,
    Text,
    Value,
    Whole,
    any_case,
)


def _argument_list(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError(
            'must be a list, not a string: write ["mpirun", "-n", "2", …], or ["sh", "-c", "the line"]'
        )
    return value


_Words = Annotated[list[Text], BeforeValidator(_argument_list)]


class _Open(Value):
    """The parts of a pod template that we read. The API server checks the rest."""

    model_config = ConfigDict(extra="allow")


class _Named(_Open):
    name: Text


class _Variable(_Named):
    value: Text = ""


class _VolumeMount(_Named):
    mountPath: Text


class _Port(_Open):
    containerPort: Count


class _Resources(Value):
    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}
    claims: list[Raw] = []


class _Container(_Open):
    name: DnsLabel
    image: Image | None = None
    command: _Words = []
    args: _Words = []
    env: list[_Variable] = []
    envFrom: list[Raw] = []
    ports: list[_Port] = []
    volumeMounts: list[_VolumeMount] = []
    resources: _Resources | None = None
    securityContext: Raw = {}
    lifecycle: Raw = {}


class _PodSpec(_Open):
    containers: Annotated[list[_Container], Field(min_length=1)]
    initContainers: list[_Container] = []
    volumes: list[_Named] = []


class _Metadata(Value):
    name: Text = ""
    generateName: Text = ""
    namespace: DnsLabel | None = None
    labels: Labels = {}
    annotations: Annotations = {}
    creationTimestamp: Any = None


class _Template(Value):
    metadata: _Metadata | None = None
    spec: _PodSpec


class _Replicas(Value):
    replicas: Whole | None = None
    restartPolicy: Literal["Never", "OnFailure", "Always", "ExitCode"] | None = None
    template: _Template


class _Single(_Replicas):
    replicas: Annotated[Count, Field(le=1)] = 1


class _SchedulingPolicy(Value):
    minAvailable: Count | None = None
    queue: Text | None = None
    priorityClass: Text | None = None
    minResources: Raw | None = None
    scheduleTimeoutSeconds: Whole | None = None


class RunPolicy(Value):
    cleanPodPolicy: Annotated[str, any_case("All", "Running", "None")] | None = None
    ttlSecondsAfterFinished: Whole | None = None
    activeDeadlineSeconds: Count | None = None
    backoffLimit: Whole | None = None
    schedulingPolicy: _SchedulingPolicy | None = None
    suspend: bool = False
    managedBy: Text | None = None


class _MPIRoles(Value):
    Launcher: _Single
    Worker: _Replicas | None = None


class _MPI(Value):
    slotsPerWorker: Count = 1
    runPolicy: RunPolicy | None = None
    mpiReplicaSpecs: _MPIRoles


class _MPIv1(_MPI):
    mainContainer: Text = ""


class _MPIv1alpha2(_MPIv1):
    mpiDistribution: Literal["OpenMPI", "IntelMPI", "MPICH"] = "OpenMPI"


class _MPIv2beta1(_MPI):
    mpiImplementation: Literal["OpenMPI", "Intel", "MPICH"] = "OpenMPI"
    sshAuthMountPath: PodPath | None = None
    launcherCreationPolicy: Literal["AtStartup", "WaitForWorkersReady"] = "AtStartup"
    runLauncherAsWorker: bool = False


class _MXRoles(Value):
    Scheduler: _Single | None = None
    Server: _Replicas | None = None
    Worker: _Replicas


class _MX(Value):
    jobMode: Literal["MXTrain"] = "MXTrain"
    runPolicy: RunPolicy | None = None
    mxReplicaSpecs: _MXRoles


class _MPIConfig(Value):
    slots: Count | None = None


class _Master(Value):
    mpiConfig: _MPIConfig | None = None
    activeDeadlineSeconds: Count | None = None
    backoffLimit: Whole | None = None
    template: _Template


class _WorkerSet(Value):
    mpiConfig: _MPIConfig | None = None
    replicas: Count = 1
    template: _Template


class _Chainer(Value):
    backend: Literal["mpi"] = "mpi"
    master: _Master
    workerSets: dict[SetName, _WorkerSet] = {}


class Envelope(Value):
    apiVersion: str
    kind: str
    metadata: _Metadata
    spec: Raw


SPEC_FIELDS: dict[str, dict[str, type[Value]]] = {
    "MPIJob": {"v2beta1": _MPIv2beta1, "v1": _MPIv1, "v1alpha2": _MPIv1alpha2},
    "MXJob": {"v1": _MX, "v1beta1": _MX},
    "ChainerJob": {"v1alpha1": _Chainer},
}
"""For each kind and version that can be read."""
