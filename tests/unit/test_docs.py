"""The manual's links lead somewhere, and its tasks are valid jobs."""

import re
import shutil

import pytest
from airflow.sdk import DAG

from airflow_mpi_provider.testing import check_dag
from sandbox.layout import CHECKOUT

PAGES = [CHECKOUT / "README.md", CHECKOUT / "CONTRIBUTING.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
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
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(CHECKOUT)})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_modules_that_a_page_names_exist(page):
    roots = (CHECKOUT, CHECKOUT / "airflow_mpi_provider")
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text())
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_comes_from_a_dag_that_is_run_or_makes_valid_tasks(name, tmp_path):
    if all(line.strip() in SOURCES for line in EXAMPLES[name].splitlines()):
        return
    with DAG("example") as dag:
        exec(compile(EXAMPLES[name], name, "exec"), {})
    shutil.copytree(CHECKOUT / "dags", tmp_path / "dags")
    (tmp_path / "trainer").symlink_to(CHECKOUT / "examples/nightly")
    dag.fileloc = str(tmp_path / "dags/example.py")
    manifests = check_dag(dag)
    assert manifests or "Hook" in EXAMPLES[name]
    assert all(manifests.values())
