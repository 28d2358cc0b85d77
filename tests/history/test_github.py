import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from pytest_reeval.history import github

WORKFLOW = Path(__file__).parents[2] / "examples/ci/evals.yml"


def test_the_example_workflow_passes_actionlint(require):
    require(shutil.which("actionlint"), "actionlint is not on the PATH: see .ci/run")
    done = subprocess.run(["actionlint", WORKFLOW], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


URL, SHA = "https://git.invalid/reeval.git", "0a" * 20


@pytest.mark.parametrize(
    ("url", "commit", "code", "said"),
    [
        (URL, SHA, 0, f"pip install git+{URL}@{SHA}\n"),
        ("", "", 1, "::error::Set the repository variable REEVAL_GIT_URL"),
        (URL.replace("https", "http"), SHA, 1, "::error::Set the repository variable REEVAL_GIT"),
        (URL, "", 1, "::error::Set the repository variable REEVAL_COMMIT"),
        (URL, "main", 1, "::error::Set the repository variable REEVAL_COMMIT"),
        (URL, SHA[:12], 1, "::error::Set the repository variable REEVAL_COMMIT"),
    ],
)
def test_the_example_workflow_installs_only_a_pinned_commit(url, commit, code, said):
    steps = yaml.safe_load(WORKFLOW.read_bytes())["jobs"]["evals"]["steps"]
    (step,) = (step for step in steps if "pip " in step.get("run", ""))
    script = f'pip() {{ echo pip "$@"; }}\n{step["run"]}'
    variables = dict(zip(step["env"], (url, commit), strict=True))

    done = subprocess.run(["bash", "-ec", script], env=variables, capture_output=True, text=True)

    assert (done.returncode, done.stdout.count("\n")) == (code, 1)
    assert done.stdout.startswith(said)


def test_annotations(root, make_run, case, monkeypatch):
    (root / "test_e.py").touch()
    run = make_run(case("a,b%\n::x", "F"), case("b", "."), case("c[1]", "."), case("c[2]", "E"))
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    assert list(github.error_annotations(run, root)) == []
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(root.parent))
    place = "file=my projé/test_e.py,title=test_e.py%3A%3A"
    assert list(github.error_annotations(run, root)) == [
        f"::error {place}a%2Cb%25%0A%3A%3Ax::failed: greets",
        f"::warning {place}c::infra error: the sandbox died",
    ]


def test_a_long_summary_is_cut_to_fit(tmp_path, make_run, case, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    monkeypatch.setattr(github, "MAX_SUMMARY_BYTES", 500)
    github.add_summary(make_run(*(case(f"é{n}", "F") for n in range(50))))
    text = (tmp_path / "summary").read_text()
    assert len(text) < 600
    assert text.endswith("summary.md.\n")
