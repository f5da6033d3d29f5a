"""Text that Airflow knows to be secret. It travels in the job's own Secret, and reaches pods as variables."""

import base64
import re
from collections.abc import Sequence

from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods, merged

_REFERENCE = re.compile(r"(?<!\$)(\$\$)*\$\([\w.-]+\)")
"""Kubernetes would not fill it in within a Secret's value."""


class SecretTexts:
    def __init__(self, secret_name: str, attempt: Attempt) -> None:
        self._name, self._attempt = secret_name, attempt
        self._numbers: dict[str, int] = {}

    def is_in(self, *texts: str, name: str | None = None) -> bool:
        is_secret = self._attempt.is_secret
        return is_secret is not None and any(is_secret(text, name) for text in texts)

    def of_airflow(self, source: str) -> Manifest:
        """The ``valueFrom`` for a connection's field or a Variable. Rendering alone does not read it."""
        return self._source(self._attempt.from_airflow.get(source, source))

    def variable(self, text: str, all_pods: Sequence[Pods]) -> str:
        """The name of a variable that holds the text in these pods."""
        entry = self._entry(text)
        for pods in all_pods:
            pods.main["env"] = merged(pods.main.get("env"), [entry])
        return str(entry["name"])

    def hide(self, container: Manifest) -> None:
        """Take the secret texts out of a container's variables and command line."""
        if self._attempt.is_secret is None:
            return
        variables = [
            {"name": each["name"], "valueFrom": self._source(text)}
            if (text := self._secret(each.get("value"), each["name"]))
            else each
            for each in container.get("env", ())
        ]
        for key in (key for key in ("command", "args") if key in container):
            entries = [self._entry(text) if (text := self._secret(word)) else None for word in container[key]]
            container[key] = [
                f"$({each['name']})" if each else word
                for word, each in zip(container[key], entries, strict=True)
            ]
            variables = merged(variables, filter(None, entries))
        container |= {"env": variables} if variables else {}

    def data(self) -> dict[str, str]:
        return {
            str(number): base64.b64encode(text.encode()).decode() for text, number in self._numbers.items()
        }

    def _secret(self, written: object, name: str | None = None) -> str | None:
        """What Kubernetes would make of it, if that is secret."""
        if not isinstance(written, str) or _REFERENCE.search(written):
            return None
        text = written.replace("$$", "$")
        return text if self.is_in(text, name=name) else None

    def _source(self, text: str) -> Manifest:
        number = self._numbers.setdefault(text, len(self._numbers))
        return {"secretKeyRef": {"name": self._name, "key": str(number)}}

    def _entry(self, text: str) -> Manifest:
        source = self._source(text)
        return {"name": f"AIRFLOW_MPI_SECRET_{self._numbers[text]}", "valueFrom": source}
