"""Whether a pod's placement names spot or preemptible nodes.

Clouds and users spell that in many ways, so the rule reads the words of labels and taints.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from airflow_mpi_provider.kubernetes.render.plan import Manifest

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_SPOT_WORDS = {"spot", "spotinstance", "spotinstances", "spotvm", "preemptible", "preemptable"}
_NEGATIONS = {"no", "non", "not", "never", "without"}
_OFF_WORDS = {"false", "no", "0", "off", "none", "never", "disabled"}
_ON_DEMAND = "ondemand"
_ON_DEMAND_SYNONYMS = {
    "cloud.google.com/gke-provisioning": "standard",
    "kubernetes.azure.com/priority": "regular",
    "kubernetes.azure.com/scalesetpriority": "regular",
    "node.kubernetes.io/lifecycle": "normal",
    "spotinst.io/node-lifecycle": "od",
}
"""What these labels say in place of "on demand"."""
_AKS_SPOT_KEY = "kubernetes.azure.com/scalesetpriority"
"""AKS marks its spot nodes with this key, whose own words do not say so."""


@dataclass(frozen=True)
class _Requirement:
    """An entry of a node selector, an expression of a node affinity, or a toleration."""

    key: str
    operator: str
    values: tuple[str, ...]

    def names_spot(self) -> bool:
        if self.operator == "In":
            return any(map(self._is_spot_value, self.values))
        if self.operator == "Exists":
            return self._is_spot_key() or self.key == _AKS_SPOT_KEY
        if self.operator == "NotIn":
            return self._leaves_spot_but_not_on_demand()
        return False

    def _is_spot_key(self) -> bool:
        # The prefix is only the domain of whoever made the label, such as spot.io.
        name = self.key.rpartition("/")[2]
        return _says_spot(name)

    def _is_spot_value(self, value: str) -> bool:
        if _says_spot(value):
            return True
        return self._is_spot_key() and not self._switches_off(value)

    def _switches_off(self, value: str) -> bool:
        return value.lower() in _OFF_WORDS or self._is_on_demand(value)

    def _is_on_demand(self, value: str) -> bool:
        return "".join(_words(value)) in (_ON_DEMAND, _ON_DEMAND_SYNONYMS.get(self.key))

    def _leaves_spot_but_not_on_demand(self) -> bool:
        excludes_on_demand = any(map(self._is_on_demand, self.values))
        excludes_spot = any(map(self._is_spot_value, self.values))
        return excludes_on_demand and not excludes_spot


def names_spot_nodes(pod_spec: Manifest) -> bool:
    """Whether the pod's node selector, node affinity or tolerations ask for spot nodes or accept them."""
    requirements = (*_of_node_selector(pod_spec), *_of_node_affinity(pod_spec), *_of_tolerations(pod_spec))
    return any(requirement.names_spot() for requirement in requirements)


def _of_node_selector(pod_spec: Manifest) -> Iterator[_Requirement]:
    for key, value in (pod_spec.get("nodeSelector") or {}).items():
        yield _Requirement(key, "In", (str(value),))


def _of_node_affinity(pod_spec: Manifest) -> Iterator[_Requirement]:
    for term in _node_affinity_terms(pod_spec):
        for expression in term.get("matchExpressions") or ():
            values = tuple(map(str, expression.get("values") or ()))
            yield _Requirement(expression.get("key") or "", expression.get("operator") or "", values)


def _node_affinity_terms(pod_spec: Manifest) -> Iterator[Manifest]:
    affinity = pod_spec.get("affinity") or {}
    node_affinity = affinity.get("nodeAffinity") or {}
    required = node_affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}
    yield from required.get("nodeSelectorTerms") or ()
    for preferred in node_affinity.get("preferredDuringSchedulingIgnoredDuringExecution") or ():
        yield preferred.get("preference") or {}


def _of_tolerations(pod_spec: Manifest) -> Iterator[_Requirement]:
    for toleration in pod_spec.get("tolerations") or ():
        key = toleration.get("key") or ""
        if toleration.get("operator") == "Exists":
            yield _Requirement(key, "Exists", ())
        else:
            yield _Requirement(key, "In", (str(toleration.get("value", "")),))


def _says_spot(text: str) -> bool:
    """
    >>> [_says_spot(text) for text in ("h100-spot", "Ec2Spot", "hotspot", "non-spot", "spot-disabled")]
    [True, True, False, False, False]
    """
    words = _words(text)
    for before, word in pairwise(words):
        if word in _SPOT_WORDS and before in _NEGATIONS:
            return False
        if before in _SPOT_WORDS and word.isalpha() and word in _OFF_WORDS:
            return False
        if (before, word) == ("hot", "spot"):
            return False
    return not _SPOT_WORDS.isdisjoint(words)


def _words(text: str) -> list[str]:
    """Punctuation, digits and capitals all start a new word."""
    return [word.lower() for word in _WORD.findall(text)]
