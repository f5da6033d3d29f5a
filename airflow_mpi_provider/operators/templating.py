"""Templating that reaches path keys and ``V1*`` objects, and leaves all other text exactly as it is."""

from typing import TYPE_CHECKING, Any

from airflow_mpi_provider._airflow.compat.rendering import RenderedFields, require_rendered_fields
from airflow_mpi_provider.job.spec.client_models import env_mapping, is_model, plain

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
            rendered = {}
            for key, item in content.items():
                rendered_key = self.render_template(key, context, jinja_env)
                rendered[rendered_key] = self.render_template(item, context, jinja_env, seen_oids)
            return rendered
        elif is_model(content):
            content = plain(content)
        return super().render_template(content, context, jinja_env, seen_oids)

    def rendered_field(self, name: str, value: Any) -> Any:
        # A decorated function gets its arguments as they were given.
        return value if name in ("op_args", "op_kwargs") else _to_store(name, value)


def _to_store(name: Any, value: Any) -> Any:
    """A rendered field in a form that Airflow can store safely.

    Airflow masks a secret by its key, so a list of variables becomes a mapping. Airflow 3.0 fails on a key
    that is a number, so such a key becomes text.
    """
    if name == "env_vars":
        value = env_mapping(plain(value))
    if type(value) is list:
        return [_to_store(None, item) for item in value]
    if type(value) is dict:
        return {str(key) if type(key) is int else key: _to_store(key, item) for key, item in value.items()}
    return value
