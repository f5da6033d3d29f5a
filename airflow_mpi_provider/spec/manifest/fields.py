"""The fields of each kind of manifest. A controller ignores an unknown one, and stalls on a bad one."""

from typing import Annotated, Any, Literal

from pydantic import Field

from airflow_mpi_provider.spec.jobs import SetName
from airflow_mpi_provider.spec.template import Container, Metadata, PodSpec, Template
from airflow_mpi_provider.spec.values import (
    Count,
    DnsLabel,
    PodPath,
    Raw,
    Spelled,
    Text,
    Value,
    Whole,
    any_case,
    as_in,
)


class _Container(Container):
    name: DnsLabel


class _PodSpec(PodSpec):
    containers: Annotated[list[_Container], Field(min_length=1)]  # type: ignore[assignment]


class _Template(Template):
    spec: _PodSpec


_TypedTemplate = Annotated[_Template, as_in("V1PodTemplateSpec")]


class _Replicas(Value):
    replicas: Whole | None = None
    restartPolicy: Literal["Never", "OnFailure", "Always", "ExitCode"] | None = None
    template: _TypedTemplate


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
    template: _TypedTemplate


class _WorkerSet(Value):
    mpiConfig: _MPIConfig | None = None
    replicas: Count = 1
    template: _TypedTemplate


class _Chainer(Value):
    backend: Literal["mpi"] = "mpi"
    master: _Master
    workerSets: dict[SetName, _WorkerSet] = {}


class Envelope(Value):
    apiVersion: str
    kind: str
    metadata: Metadata
    spec: Annotated[dict[str, Any], Spelled]


SPEC_FIELDS: dict[str, dict[str, type[Value]]] = {
    "MPIJob": {"v2beta1": _MPIv2beta1, "v1": _MPIv1, "v1alpha2": _MPIv1alpha2},
    "MXJob": {"v1": _MX, "v1beta1": _MX},
    "ChainerJob": {"v1alpha1": _Chainer},
}
"""For each kind and version that can be read."""
