"""What a lead that leaves passes on to the next one. The workers stay, and carry it. No I/O."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any, Mapping, NamedTuple

from .events import AgentState, Fault


class Handover(NamedTuple):
    state_fields: Mapping[str, Any]
    has_found_launcher: bool
    """The command has turned out to start a launcher."""

    @classmethod
    def of(cls, state: AgentState, *, has_found_launcher: bool) -> Handover:
        """The result and the metrics stay behind, since they can be large and Airflow has read them."""
        brief = replace(state, result=None, metrics={}, verdict=None, failed_at=None, hang=None)
        return cls(asdict(brief), has_found_launcher)

    @property
    def state(self) -> AgentState:
        # A message has lists in place of tuples.
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in self.state_fields.items()
        }
        fields["faults"] = tuple(Fault(**fault) for fault in fields["faults"])
        return AgentState(**fields)
