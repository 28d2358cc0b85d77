"""Each Python and YAML block of the docs is run, and each link leads somewhere."""

import re
import shutil
from pathlib import Path

import jsonschema
import pytest
import yaml

from pytest_reeval.cases.document import Document
from pytest_reeval.cases.reading import read_cases
from pytest_reeval.cli import schemas
from pytest_reeval.plan.project import read_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [
        pytest.param(found[1], id=f"{page.name}:{text[: found.start()].count(chr(10)) + 1}")
        for page in PAGES
        for text in [page.read_text(encoding="utf-8")]
        for found in re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    ]


def test_python_runs_and_its_evals_can_be_planned(project):
    project.config("""
        harness: {kind: claude-code, model: claude-sonnet-4-5}
        profiles: {pr: {}, nightly: {}}
    """)
    for block in blocks("python"):
        project.write("test_" + re.sub(r"\W", "_", block.id) + ".py", block.values[0])

    result = project.run("--collect-only", "--strict-markers")

    assert result.code == 0


@pytest.mark.parametrize("text", blocks("yaml"))
def test_yaml_is_a_config_or_cases(text, tmp_path):
    if "cases" in yaml.safe_load(text):
        (tmp_path / "a.eval.yaml").write_text(text, encoding="utf-8")
        assert read_cases(Document(tmp_path / "a.eval.yaml", "a.eval.yaml"))[0]
        return
    (tmp_path / "reeval.yaml").write_text(text, encoding="utf-8")
    read_config(tmp_path / "reeval.yaml", "reeval.yaml")
    jsonschema.validate(yaml.safe_load(text), schemas.of_config())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = (
            re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M) if anchor else []
        )
        slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert not anchor or anchor in slugs, f"{target}#{anchor}"


def test_the_readme_shows_the_quickstart_and_what_it_prints(project):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    ignored = shutil.ignore_patterns(".reeval", "__pycache__")
    shutil.copytree(ROOT / "examples/quickstart", project.root, ignore=ignored, dirs_exist_ok=True)

    result = project.run()

    assert result.code == 0
    assert (project.root / "test_greet.py").read_text() in readme
    assert re.search(r"```text\n(.*?)```", readme, re.DOTALL)[1] in result.out
