"""A mistake in a template does not put the contents of ``files`` or of a manifest's Secret into the log."""

import logging
import traceback

import jinja2
import pytest

from airflow_mpi_provider import MPIJobOperator, TrainingJobOperator

TEXT = "token = 's3cr3t'; print(f'{{ token }')"


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        (MPIJobOperator, "files", {"/app/train.py": {"text": TEXT}}),
        (
            TrainingJobOperator,
            "manifest",
            [{"apiVersion": "v1", "kind": "Secret", "stringData": {"script": TEXT}}],
        ),
    ],
)
def test_the_log_names_the_field_and_does_not_quote_it(kind, field, value, caplog, capfd):
    operator = kind(task_id="train", **{field: value})

    with caplog.at_level(logging.INFO), pytest.raises(jinja2.TemplateSyntaxError) as raised:
        operator.render_template_fields({})

    logged = caplog.text + "".join(capfd.readouterr())
    assert "s3cr3t" not in logged + "".join(traceback.format_exception(raised.value))
    assert field in logged
