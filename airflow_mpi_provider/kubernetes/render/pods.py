"""A group's pod template while it is being put together."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass

from airflow_mpi_provider.job.spec.command_line import literal
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.pod_options import Mount
from airflow_mpi_provider.kubernetes.render.plan import Manifest

COMPLETION_INDEX: Manifest = {
    "fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
}
"""The ``valueFrom`` for a pod's number in an Indexed Job."""
INDEXES = 10_000
"""The ``completions`` of a Job that gives each successor a new index."""


def merged(under: Iterable[Manifest] | None, over: Iterable[Manifest], key: str = "name") -> list[Manifest]:
    """One list from two, in which a later entry replaces an earlier one with the same key."""
    return list({entry.get(key): entry for entry in (*(under or ()), *over)}.values())


@dataclass
class Pods:
    group: Group
    template: Manifest
    """Its first container is the main one, which is where Kubeflow's controllers look."""
    user_command: tuple[str, ...] = ()
    """What the main container runs of the user's, as far as the template shows it. Set by `wrapper.wrap`."""
    wrapped: bool = False
    """Whether that runs under our script."""
    has_service: bool = False
    """Each pod has a Service of its own host name."""
    has_lead: bool = False
    """The lead's script ends these pods when the job cannot go on."""
    only_hosts: bool = False
    """The pods only host ranks for the lead, and never end by themselves."""
    is_replaced: bool = False
    """A pod that is told to stop gets a successor, while the job's other pods stay."""
    is_renumbered: bool = False
    """That successor may have a new index."""
    has_agent: bool = False
    """The job cannot run without the agent. Otherwise only the pod can tell whether its image has Python."""

    @property
    def spec(self) -> Manifest:
        spec: Manifest = self.template["spec"]
        return spec

    @property
    def main(self) -> Manifest:
        container: Manifest = self.spec["containers"][0]
        return container

    @property
    def all_containers(self) -> list[Manifest]:
        return [*self.spec.get("initContainers", ()), *self.spec["containers"]]

    @property
    def labels(self) -> dict[str, str]:
        labels: dict[str, str] = self.template["metadata"]["labels"]
        return labels

    @property
    def annotations(self) -> dict[str, str]:
        annotations: dict[str, str] = self.template["metadata"]["annotations"]
        return annotations

    def set_env(self, variables: Mapping[str, str | Manifest]) -> None:
        """Set variables to text, or to a ``valueFrom``."""
        self.main["env"] = merged(self.main.get("env"), env_entries(variables))

    def default_env(self, variables: Mapping[str, str | Manifest]) -> None:
        """Like ``set_env``, but what the user has set stands."""
        own = self.main.get("env", [])
        taken = {entry.get("name") for entry in own}
        self.main["env"] = own + [entry for entry in env_entries(variables) if entry["name"] not in taken]

    def append_env(self, entries: Sequence[Manifest], *, sidecars: bool) -> None:
        """Add variables as Kubeflow's controllers do: after the user's, whose values they replace."""
        names = {entry["name"] for entry in entries}
        containers = self.spec["containers"] if sidecars else [self.main]
        for container in containers:
            own = container.get("env", [])
            # Kubernetes warns of a name that is given twice, so one stays only if a $(NAME) needs its value.
            values = " ".join(entry.get("value", "") for entry in own)
            kept = [entry for entry in own if entry["name"] not in names or f"$({entry['name']})" in values]
            container["env"] = [*kept, *entries]

    def add_volume(self, name: str, source: Manifest) -> None:
        self.spec["volumes"] = merged(self.spec.get("volumes"), [{"name": name, **source}])

    def mount(self, volume: str, path: str, **options: object) -> None:
        mount = {"name": volume, "mountPath": path, **options}
        self.main["volumeMounts"] = merged(self.main.get("volumeMounts"), [mount], "mountPath")

    def volume_for(self, mount: Mount) -> str:
        """One volume for each source: a pod that lists a claim twice never starts."""
        source: Manifest
        if mount.pvc:
            source = {"persistentVolumeClaim": {"claimName": mount.pvc}}
        elif mount.host_path:
            source = {"hostPath": {"path": mount.host_path}}
        elif mount.secret:
            source = {"secret": {"secretName": mount.secret}}
        else:
            source = {"configMap": {"name": mount.config_map}}
        volumes = self.spec.get("volumes", ())
        name: str = next(
            (volume["name"] for volume in volumes if source.items() <= volume.items() and "name" in volume),
            f"airflow-mpi-mount-{len(volumes)}",
        )
        self.add_volume(name, source)
        return name

    def has_mount_within(self, folder: str) -> bool:
        return any(
            is_within(mount.get("mountPath", ""), folder) for mount in self.main.get("volumeMounts", ())
        )

    def secret_mounts(self) -> list[str]:
        """The paths at which the main container has the contents of a Secret."""
        volumes = {volume.get("name") for volume in self.spec.get("volumes", ()) if _holds_secret(volume)}
        mounts = self.main.get("volumeMounts", ())
        return [mount.get("mountPath", "") for mount in mounts if mount.get("name") in volumes]

    def port(self, name: str, default: int) -> int:
        ports = self.main.get("ports", ())
        return next((int(port["containerPort"]) for port in ports if port.get("name") == name), default)

    def declare_port(self, name: str, default: int) -> None:
        """Give the main container a port of this name, to which probes and Services may refer."""
        ports = self.main.get("ports", [])
        # On the node's network, the port would keep the job's pods off each other's nodes.
        if not self.spec.get("hostNetwork") and all(port.get("name") != name for port in ports):
            self.main["ports"] = [*ports, {"name": name, "containerPort": default}]

    def cpu_and_memory(self) -> Manifest:
        """The main container's ``resources``, without its devices."""
        return {
            side: {name: amounts[name] for name in ("cpu", "memory") if name in amounts}
            for side in ("requests", "limits")
            if (amounts := self.main.get("resources", {}).get(side))
        }

    def helper(self, name: str, command: Iterable[str], image: str | None = None) -> Manifest:
        """A container of ours with the main one's variables, mounts and restrictions, but no resources."""
        shared = ("imagePullPolicy", "securityContext", "env", "envFrom", "volumeMounts")
        return {
            "name": name,
            "image": image or self.main["image"],
            "command": [literal(word) for word in command],
            **{key: self.main[key] for key in shared if key in self.main},
        }

    def add_first_init_container(self, container: Manifest) -> None:
        # Under a quota every container needs resources, and an init container's cost nothing more.
        container = container | {"resources": self.cpu_and_memory()}
        self.spec["initContainers"] = [container, *self.spec.get("initContainers", ())]


def mount_options(mount: Mount) -> Manifest:
    options = {"subPath": mount.sub_path, "readOnly": mount.read_only}
    return {key: value for key, value in options.items() if value}


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _holds_secret(volume: Manifest) -> bool:
    projected = (volume.get("projected") or {}).get("sources") or ()
    return any("secret" in source for source in (volume, *projected))


def env_entries(variables: Mapping[str, str | Manifest]) -> list[Manifest]:
    return [
        {"name": name, "value": literal(value)}
        if isinstance(value, str)
        else {"name": name, "valueFrom": deepcopy(value)}
        for name, value in variables.items()
    ]
