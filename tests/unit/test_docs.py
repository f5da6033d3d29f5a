"""The manual's links lead somewhere, and its tasks are valid jobs."""

import re

import pytest
from airflow.sdk import DAG

from airflow_mpi_provider.operators.base import BaseTrainingJobOperator
from airflow_mpi_provider.render.job import render
from airflow_mpi_provider.render.plan import Target
from airflow_mpi_provider.spec.conduct import parse_task
from airflow_mpi_provider.spec.tracking import Attempt, new_job_id
from sandbox.layout import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
SOURCES = "".join(path.read_text() for path in (CHECKOUT / "dags").rglob("*.py"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_comes_from_a_dag_that_is_run_or_makes_valid_tasks(name):
    if all(line.strip() in SOURCES for line in EXAMPLES[name].splitlines()):
        return
    with DAG("example") as dag:
        exec(compile(EXAMPLES[name], name, "exec"), {})
    jobs = [task for task in dag.tasks if isinstance(task, BaseTrainingJobOperator)]
    assert jobs or "Hook" in EXAMPLES[name]
    for task in jobs:
        task.render_template_fields({"ds": "2026-01-01"})
        spec, _ = parse_task(task.kind, task.job_parameters({}), CHECKOUT / "dags")
        assert render(spec, Attempt(job_id=new_job_id()), Target("native", "default")).children
