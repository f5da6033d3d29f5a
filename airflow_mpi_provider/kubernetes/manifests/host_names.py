"""The names that a manifest gives for its own pods. Each run has others, so that runs can coexist.

Cluster DNS has no aliases for one run alone, so the names are replaced in what the containers are told.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest, command_line, title
from airflow_mpi_provider.job.spec.problems import Problem
from airflow_mpi_provider.kubernetes.controllers import reader_of
from airflow_mpi_provider.kubernetes.manifests.references import texts
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods

_ROLES = r"worker|server|scheduler|master|node-0|workerset-[\w-]{1,14}?"
_COMPUTED = r"\$\w+|\$?\{[^{}\n]{0,80}\}|\$\(\(?[^()\n]{0,80}\)\)?|%[ds]"
_BEFORE_A_HOST = re.compile(
    r"(?i)(?:://|@|(?:host|addr|endpoint|\bssh|nslookup|\bping|\bnc|\s-H)\w*[= ]+(?:-\w+ +)*['\"]?)$"
)
_AFTER_A_HOST = re.compile(r":[\d$]| +slots=")
_FIELDS_WITH_COMMANDS = ("lifecycle", "startupProbe", "readinessProbe", "livenessProbe")
_KUBECTL = re.compile(r"\bkubectl\b(?:\\\n|[^;&|\n])*")
_CLUSTER_DOMAIN = r"\.(?:[\w-]+|\$\w+|\$[({]\w+[)}])\.svc\b"


def _pattern(name: str, namespace: str | None, variables: Sequence[str] = ()) -> re.Pattern[str]:
    """Matches the name of a pod of the job ``name``. ``variables`` hold that name, and may stand for it."""
    spellings = [name]
    for variable in variables:
        spellings += [f"${variable}", f"${{{variable}}}", f"$({variable})"]
    job = f"(?:{'|'.join(map(re.escape, spellings))})"
    in_namespace = rf"|\.{re.escape(namespace)}(?![\w.-])" if namespace else ""
    return re.compile(
        rf"(?:(?<![\w/.$-])|(?<=://)|(?<=/dev/tcp/)){job}"
        rf"-(?P<pod>launcher|(?:{_ROLES})-(?:(?P<number>\d+)|{_COMPUTED}))"
        # mpi-operator once named the Service NAME-worker. training-operator gives each pod a Service.
        rf"(?:(?P<domain>\.{job}(?:-worker)?)(?![\w-]|\.svc\b)|(?=(?P<service>{_CLUSTER_DOMAIN}{in_namespace}))"
        # Any other ending makes it the name of a file.
        r"|(?![\w-]|\.\w|/(?!\d)))"
    )


def _is_host(found: re.Match[str], variable: str = "") -> bool:
    """Whether a match of `_pattern` is used as a host name, judging by its form and the text around it."""
    if found["number"] or found["domain"] or found["service"]:
        return True
    start = found.start()
    before = found.string[max(0, start - 80) : start] if start else f"{variable}="
    return bool(_BEFORE_A_HOST.search(before) or _AFTER_A_HOST.match(found.string, found.end()))


def in_shared_objects(manifest: ParsedManifest) -> Iterator[Problem]:
    """Refuse pod names in the extra objects. All runs share those, so no name can be replaced in them."""
    if not manifest.name:
        return
    pattern = _pattern(manifest.name, manifest.parameters.get("namespace", "default"))
    for item in manifest.extra_objects:
        if item["kind"] == "Secret":
            continue
        for path, text in texts(item.get("data", {}), "data"):
            if found := next(filter(_is_host, pattern.finditer(text)), None):
                yield Problem(
                    f"{title(item)}.{path}",
                    f"names the pod {found[0]}, but each run has its own names and all share this object. "
                    "Put the name in the container's env, where it is replaced, and read that variable here",
                )


def kubectl_calls(container: Manifest) -> list[str]:
    """The parts of a container's command line from each ``kubectl`` to the end of its arguments."""
    return _KUBECTL.findall(" ".join(command_line(container)))


def given_to_kubectl(manifest: ParsedManifest) -> Iterator[str]:
    """Where a container asks the API server for one of the job's pods by name, which a Job's pod lacks."""
    if not manifest.name:
        return
    pattern = _pattern(manifest.name, None)
    for source in manifest.replica_sets:
        pod = source.template["spec"]
        for container in (*pod.get("initContainers", ()), *pod["containers"]):
            calls = re.sub(r"\bpods?/", "", " ".join(kubectl_calls(container)))
            if found := pattern.search(calls):
                yield (
                    f"the container {container.get('name')} in {source.path} gives kubectl the pod "
                    f"{found[0]}, but a Job's pods have random names. Select the pod by its labels, or wait "
                    "for its host name."
                )


def follow_run(pods: Pods, manifest: ParsedManifest, new: str, namespace: str) -> None:
    """Make the containers name the pods of the job ``new`` instead of the manifest's."""
    if not manifest.name:
        return
    for container in pods.all_containers:
        variables = [each for each in container.get("env", ()) if "value" in each]
        aliases = [each["name"] for each in variables if each["value"] == manifest.name]
        renaming = _Renaming(_pattern(manifest.name, namespace, aliases), _job_pattern(manifest), new)
        for variable in variables:
            variable["value"] = renaming.apply(variable["value"], variable["name"])
        actions = _exec_actions([container.get(key) for key in _FIELDS_WITH_COMMANDS])
        for holder in (container, *actions):
            renaming.apply_to_command_line(holder)


def _job_pattern(manifest: ParsedManifest) -> re.Pattern[str]:
    """The job's name in a label selector, and as the name of the Service that mpi-operator makes."""
    name = re.escape(manifest.name)
    label = re.escape(reader_of(manifest).name_labels[0])
    in_selector = rf"(?<={label}=){name}(?![\w.-])"
    as_service = rf"(?<![\w.$-]){name}(?={_CLUSTER_DOMAIN})"
    return re.compile(f"{in_selector}|{as_service}" if manifest.uses_sshd else in_selector)


def _exec_actions(parts: Sequence[object]) -> Iterator[Manifest]:
    """The mappings with a ``command``, at any depth in these probes and lifecycle hooks."""
    for part in parts:
        if not isinstance(part, dict):
            continue
        if "command" in part:
            yield part
        else:
            yield from _exec_actions(list(part.values()))


@dataclass(frozen=True)
class _Renaming:
    pods: re.Pattern[str]
    job: re.Pattern[str]
    new: str

    def apply(self, text: object, variable: str) -> object:
        """The text with this run's names. ``variable`` is the variable or option whose value the text is."""
        if not isinstance(text, str):
            return text

        def renamed(found: re.Match[str]) -> str:
            if not _is_host(found, variable[-80:]):
                return found[0]
            host = f"{self.new}-{found['pod']}"
            if found["domain"]:
                host += f".{self.new}"
            return host

        text = self.pods.sub(renamed, text)
        return self.job.sub(self.new, text)

    def apply_to_command_line(self, holder: Manifest) -> None:
        """Rename in the ``command`` and ``args`` of a container or an exec action."""
        for key in ("command", "args"):
            words = holder.get(key)
            if isinstance(words, list):
                # An option and its value are separate words, so each word is read with the one before it.
                pairs = pairwise(["", *words])
                holder[key] = [self.apply(word, f" {option}") for option, word in pairs]
