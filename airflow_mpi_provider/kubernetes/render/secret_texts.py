"""Text that Airflow knows to be secret. It is stored in the job's Secret, and reaches pods as variables."""

import base64
import re
from collections.abc import Sequence

from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods, merged

_REFERENCE = re.compile(r"(?<!\$)(\$\$)*\$\([\w.-]+\)")
"""A reference to a variable. Text with one stays in place, since Kubernetes expands none in a Secret."""


class SecretTexts:
    def __init__(self, secret_name: str, attempt: Attempt) -> None:
        self._name = secret_name
        self._attempt = attempt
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
        variables = [self._hidden_variable(each) for each in container.get("env", ())]
        for key in ("command", "args"):
            if key in container:
                words, added = self._hidden_words(container[key])
                container[key] = words
                variables = merged(variables, added)
        if variables:
            container["env"] = variables

    def data(self) -> dict[str, str]:
        return {
            str(number): base64.b64encode(text.encode()).decode() for text, number in self._numbers.items()
        }

    def _hidden_variable(self, variable: Manifest) -> Manifest:
        text = self._secret(variable.get("value"), variable["name"])
        if not text:
            return variable
        return {"name": variable["name"], "valueFrom": self._source(text)}

    def _hidden_words(self, words: Sequence[str]) -> tuple[list[str], list[Manifest]]:
        """The words with a reference in place of each secret one, and the variables that they refer to."""
        hidden = []
        variables = []
        for word in words:
            if text := self._secret(word):
                variable = self._entry(text)
                variables.append(variable)
                hidden.append(f"$({variable['name']})")
            else:
                hidden.append(word)
        return hidden, variables

    def _secret(self, written: object, name: str | None = None) -> str | None:
        """The text that Kubernetes would pass to the container, if that text is secret."""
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
