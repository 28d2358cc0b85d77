import pytest

from pytest_reeval.cases.locate import is_case_file

OURS = "cases:\n  - name: a\n    task: b\n"


@pytest.mark.parametrize(
    ("path", "content", "is_ours"),
    [
        ("skill/evals/a.yml", OURS, True),
        ("skill/a.eval.yaml", OURS.encode("utf-8-sig"), True),
        ("skill/evals/a.yaml", OURS.encode("utf-16"), True),
        ("skill/evals/a.yaml", '{"cases": [{"name": "a", "task": "b"}]}', True),
        ("skill/evals/a.yaml", "case:\n  - task: a\n    assertions: []", True),
        ("skill/evals/a.yaml", "cases:\n  - prompt: a\n    trajectory: {}", True),
        ("skill/evals/a.yaml", OURS.replace("\n", "\r").encode(), True),
        ("skill/a.eval.yaml", "cases: []", True),
        ("elsewhere/a.eval.yaml", OURS, True),
        ("elsewhere/a.eval.yaml", "cases:\n  - inputs: a\n    assertions: []", False),
        ("elsewhere/evals/a.yaml", OURS, False),
        ("skill/a.yaml", OURS, False),
        ("skill/evals/fixtures/a.yaml", OURS, False),
        ("skill/evals/tools.yaml", "tools:\n  - name: a", False),
        ("skill/evals/dataset.yaml", "cases:\n  - name: a\n    inputs: b", False),
        ("skill/a.eval.yaml", "prompts: [a]\ntests:\n  - assert: []", False),
        ("skill/evals/broken.yaml", b"\xff{{{", False),
    ],
)
def test_only_our_files_are_taken(write, path, content, is_ours):
    write("skill/SKILL.md", "")

    assert is_case_file(write(path, content)) == is_ours


def test_a_file_that_is_asked_for_is_taken_whatever_it_holds(write):
    assert is_case_file(write("a.eval.yaml", ""), is_asked_for=True)
    assert not is_case_file(write("compose.yaml", OURS), is_asked_for=True)
