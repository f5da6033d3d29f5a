"""A PyTorchJob manifest's rendezvous: whether it joins all the pods, and whether it outlives them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from airflow_mpi_provider.frameworks import torchrun
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest
from airflow_mpi_provider.job.spec.problems import Problem

_POLICY = "manifest.spec.elasticPolicy"
_VARIABLE = re.compile(r"\$[({]?(\w+)[)}]?")


def is_own_pod(manifest: ParsedManifest, host: str) -> bool:
    return bool(re.fullmatch(rf"{re.escape(manifest.name)}-(master|worker)-\d+(\..*)?", host))


def outlives_run(manifest: ParsedManifest) -> bool:
    """Whether the rendezvous may be kept outside the job. An id that has been used stays closed there."""
    host = manifest.spec.get("elasticPolicy", {}).get("rdzvHost")
    return "etcd" in manifest.text or (host is not None and not is_own_pod(manifest, host))


@dataclass(frozen=True)
class _Launcher:
    """A group of pods whose command line shows torchrun."""

    group: Group
    path: str
    calls: Sequence[torchrun.Options]


def problems(manifest: ParsedManifest, groups: Sequence[Group]) -> Iterator[Problem]:
    """What would make each pod train alone and succeed, or wait for peers that never come."""
    pods = sum(group.replicas for group in groups)
    policy = manifest.spec.get("elasticPolicy", {})
    if pods > 1 and policy.get("standalone"):
        yield Problem(f"{_POLICY}.standalone", torchrun.split_message("standalone", pods))
    if pods > 1 and torchrun.is_loopback(policy.get("rdzvHost", "")):
        yield Problem(f"{_POLICY}.rdzvHost", torchrun.split_message(policy["rdzvHost"], pods))
    launchers = [each for group in groups if (each := _launcher(manifest, group)).calls]
    # The other pods may serve the one that trains.
    if pods > 1 and sum(each.group.replicas for each in launchers) == 1:
        return
    found = {each.path: _splitting(each, launchers, pods) for each in launchers}
    for path, options in found.items():
        for option in options:
            yield Problem(path, torchrun.split_message(option, pods), ("workers", "worker", "env_vars"))


def _launcher(manifest: ParsedManifest, group: Group) -> _Launcher:
    source = manifest.replica_set(group)
    line = group.line
    variables = {each["name"]: each.get("value") for each in source.main.get("env", ())}
    variables |= {name: each.value for name, each in group.env_vars.items()}
    known = {name: text for name, text in variables.items() if text and f"{name}=" not in " ".join(line)}

    defaults = {}
    if "elasticPolicy" in manifest.spec:
        defaults["rdzv-backend"] = manifest.spec["elasticPolicy"].get("rdzvBackend", "c10d")
    elif "PET_RDZV_BACKEND" in known:
        defaults["rdzv-backend"] = known["PET_RDZV_BACKEND"]
    if known.get("PET_STANDALONE", "0") != "0":
        defaults["standalone"] = ""
    calls = [
        defaults | {name: _filled(text, known) for name, text in options.items()}
        for options in torchrun.calls_in_container(line)
    ]
    return _Launcher(group, f"{source.path}.template", calls)


def _filled(text: str, variables: dict[str, str]) -> str:
    """An option's value, or that of the variable that it consists of."""
    found = _VARIABLE.fullmatch(text)
    if found is None or re.fullmatch(r"PET_\w+|MASTER_(ADDR|PORT)|RANK|WORLD_SIZE", found[1]):
        return text  # The controller replaces what a manifest gives for its own variables.
    return variables.get(found[1], text)


def _splitting(launcher: _Launcher, launchers: Sequence[_Launcher], pods: int) -> list[str]:
    """The options that keep these pods apart, unless the line has another torchrun that joins them."""
    found = [list(torchrun.splitting(_binding(each, launcher, launchers), pods)) for each in launcher.calls]
    return found[0] if all(found) else []


def _binding(
    options: torchrun.Options, launcher: _Launcher, launchers: Sequence[_Launcher]
) -> torchrun.Options:
    """Without the options that are right in a role's own command line, though wrong in one for all pods."""
    others = [each for other in launchers if other is not launcher for each in other.calls]
    harmless = set()
    if launcher.group.replicas == 1:
        for name in ("node-rank", "rdzv-endpoint"):
            if all(each.get(name) != options.get(name) for each in others):
                harmless.add(name)
    if options.get("nnodes") == str(sum(each.group.replicas for each in launchers)):
        harmless.add("nnodes")  # The job's other pods run something else.
    if options.get("rdzv-backend", "static") != "static":
        harmless.add("node-rank")  # The other back ends assign the ranks themselves.
    return {name: text for name, text in options.items() if name not in harmless}
