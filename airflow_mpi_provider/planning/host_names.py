"""The names that a manifest gives for its own pods. Each run has others, so that runs can coexist.

Cluster DNS has no aliases for one run alone, so the names are replaced in what the containers are told.
"""

import re
from collections.abc import Iterator, Sequence

from airflow_mpi_provider.planning.references import texts
from airflow_mpi_provider.render.plan import Manifest
from airflow_mpi_provider.spec.parsed_manifest import ParsedManifest, title
from airflow_mpi_provider.spec.problems import Problem

_ROLES = r"worker|server|scheduler|master|node-0|workerset-[\w-]{1,14}?"
_COMPUTED = r"\$\w+|\$?\{[^{}\n]{0,80}\}|\$\(\(?[^()\n]{0,80}\)\)?|%[ds]"
_BEFORE_A_HOST = re.compile(
    r"(?i)(?:://|@|(?:host|addr|endpoint|\bssh|nslookup|\bping|\bnc|\s-H)\w*[= ]+(?:-\w+ +)*['\"]?)$"
)
_AFTER_A_HOST = re.compile(r":[\d$]| +slots=")
_COMMANDS = ("lifecycle", "startupProbe", "readinessProbe", "livenessProbe")


def _pattern(name: str, variables: Sequence[str] = ()) -> re.Pattern[str]:
    """``variables`` hold the name, and so may stand for it."""
    spellings = [name, *(form.format(each) for each in variables for form in ("${}", "${{{}}}", "$({})"))]
    job = f"(?:{'|'.join(map(re.escape, spellings))})"
    return re.compile(
        rf"(?:(?<![\w/.$-])|(?<=://)|(?<=/dev/tcp/)){job}"
        rf"-(?P<pod>launcher|(?:{_ROLES})-(?:(?P<number>\d+)|{_COMPUTED}))"
        # mpi-operator once named the Service NAME-worker. Any other ending makes it the name of a file.
        rf"(?:(?P<domain>\.{job}(?:-worker)?)(?![\w-])|(?![\w-]|\.\w|/(?!\d)))"
    )


def _is_host(found: re.Match[str], variable: str = "") -> bool:
    before = f"{variable}=" * (not found.start()) + found.string[max(0, found.start() - 80) : found.start()]
    return bool(
        found["number"]
        or found["domain"]
        or _BEFORE_A_HOST.search(before)
        or _AFTER_A_HOST.match(found.string, found.end())
    )


def in_shared_objects(manifest: ParsedManifest) -> Iterator[Problem]:
    """Those objects serve every run, so nothing can be replaced in them."""
    pattern = _pattern(manifest.name)
    for item in manifest.extra_objects if manifest.name else ():
        for path, text in texts(item.get("data", {}) if item["kind"] != "Secret" else {}, "data"):
            if found := next(filter(_is_host, pattern.finditer(text)), None):
                yield Problem(
                    f"{title(item)}.{path}",
                    f"names the pod {found[0]}, but each run has its own names and all share this object. "
                    "Put the name in the container's env, where it is replaced, and read that variable here",
                )


def follow_run(pod: Manifest, old: str, new: str) -> None:
    """Make the containers of this pod spec name the pods of the job ``new`` instead of those of ``old``."""
    for container in (*pod.get("initContainers", ()), *pod["containers"]) if old else ():
        variables = [each for each in container.get("env", ()) if "value" in each]
        pattern = _pattern(old, [each["name"] for each in variables if each["value"] == old])
        for each in variables:
            each["value"] = _replaced(each["value"], pattern, new, each["name"])
        for holder in (container, *_actions([container.get(key) for key in _COMMANDS])):
            for key in ("command", "args"):
                if isinstance(words := holder.get(key), list):
                    # An option and its value are separate words.
                    pairs = zip(["", *words], words, strict=False)
                    holder[key] = [_replaced(word, pattern, new, f" {option}") for option, word in pairs]


def _actions(parts: Sequence[object]) -> Iterator[Manifest]:
    for part in parts:
        if isinstance(part, dict):
            yield from [part] if "command" in part else _actions(list(part.values()))


def _replaced(text: object, pattern: re.Pattern[str], new: str, variable: str) -> object:
    def renamed(found: re.Match[str]) -> str:
        if not _is_host(found, variable[-80:]):
            return found[0]
        return f"{new}-{found['pod']}" + f".{new}" * bool(found["domain"])

    return pattern.sub(renamed, text) if isinstance(text, str) else text
