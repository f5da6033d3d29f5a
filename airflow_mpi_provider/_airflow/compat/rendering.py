"""The steps of templating that Airflow has no public name for."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator

from airflow_mpi_provider._airflow.compat import needed_for
from airflow_mpi_provider._airflow.compat.masking import recording_sources

if TYPE_CHECKING:
    import jinja2
    from airflow.sdk import BaseOperator as _Base
    from airflow.sdk import Context
else:
    _Base = object

_SECRET_FIELDS = ("files", "manifest", "alternatives", "job_defaults")
"""The fields whose values must stay out of the log. A manifest may have a Secret beside it.

The last two can hold the first two.
"""


class RenderedFields(_Base):
    """Lets an operator change its fields after templating, and before Airflow stores them."""

    secret_sources: tuple[str, ...] = ()
    """The connections and Variables whose secrets the templates have read."""

    def rendered_field(self, name: str, value: Any) -> Any:
        return value

    # For a mapped task Airflow calls this, and not the public render_template_fields.
    def _do_render_template_fields(
        self,
        parent: Any,
        template_fields: Iterable[str],
        context: "Context",
        jinja_env: "jinja2.Environment",
        seen_oids: set[int],
    ) -> None:
        if parent is not self:
            super()._do_render_template_fields(parent, template_fields, context, jinja_env, seen_oids)
            return
        sources = set(self.secret_sources)
        recording = recording_sources(context, sources)
        for name in template_fields:
            if name in _SECRET_FIELDS:
                self._render_secret_field(name, recording, jinja_env, seen_oids)
            else:
                super()._do_render_template_fields(parent, [name], recording, jinja_env, seen_oids)
        self.secret_sources = tuple(sorted(sources))
        for name in template_fields:
            setattr(self, name, self.rendered_field(name, getattr(self, name)))

    def _render_secret_field(
        self, name: str, context: "Context", jinja_env: "jinja2.Environment", seen_oids: set[int]
    ) -> None:
        """Render a field as Airflow does, but without logging its value when that fails."""
        value = getattr(self, name)
        try:
            if callable(value):
                value = value(context=context, jinja_env=jinja_env)
            else:
                value = self.render_template(value, context, jinja_env, seen_oids)
        except Exception:
            self.log.error("A template in the parameter %s cannot be rendered.", name)
            raise
        setattr(self, name, value)


def require_rendered_fields(feature: str) -> None:
    """Fail if this Airflow would never call `RenderedFields`."""
    with needed_for(feature):
        BaseOperator._do_render_template_fields  # noqa: B018


def secret_sources(operator: BaseOperator) -> tuple[str, ...]:
    require_rendered_fields("masking secrets while a task is deferred")
    return operator.secret_sources if isinstance(operator, RenderedFields) else ()


def context_variables(context: "Context") -> dict[str, str]:
    """The ``AIRFLOW_CTX_*`` variables."""
    with needed_for("the job's AIRFLOW_CTX_* variables"):
        from airflow.sdk.execution_time.context import context_to_airflow_vars
    return context_to_airflow_vars(context, in_env_var_format=True)
