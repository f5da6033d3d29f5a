"""Templating that reaches path keys and ``V1*`` objects, and leaves all other text exactly as it is."""

from typing import TYPE_CHECKING, Any

from airflow_mpi_provider._airflow.rendering import RenderedFields, require_rendered_fields
from airflow_mpi_provider.spec.client_models import env_mapping, plain

if TYPE_CHECKING:
    import jinja2
    from airflow.sdk import Context


class JobTemplating(RenderedFields):
    def render_template(
        self,
        content: Any,
        context: "Context",
        jinja_env: "jinja2.Environment | None" = None,
        seen_oids: set[int] | None = None,
    ) -> Any:
        if isinstance(content, list) and content is getattr(self, "env_vars", None):
            require_rendered_fields("masking secrets in a list of env_vars")
        # What a task was expanded over is in seen_oids: an upstream result is never a template.
        if seen_oids and id(content) in seen_oids:
            return content
        jinja_env = jinja_env or self.get_template_env()
        if isinstance(content, str):
            # Jinja would drop a last newline, and native rendering would turn "1.10" into 1.1.
            if jinja_env.variable_start_string not in content and jinja_env.block_start_string not in content:
                return content
        elif isinstance(content, dict):
            return {
                self.render_template(key, context, jinja_env): self.render_template(
                    item, context, jinja_env, seen_oids
                )
                for key, item in content.items()
            }
        elif hasattr(type(content), "attribute_map") or hasattr(type(content), "model_fields"):
            content = plain(content)
        return super().render_template(content, context, jinja_env, seen_oids)

    def rendered_field(self, name: str, value: Any) -> Any:
        # Airflow stores rendered fields, and masks a secret by its key.
        return _keyed_variables(name, value)


def _keyed_variables(name: Any, value: Any) -> Any:
    if name == "env_vars":
        return env_mapping(plain(value))
    return {key: _keyed_variables(key, item) for key, item in value.items()} if type(value) is dict else value
