import pytest

from pytest_reeval.common.globs import matcher

PATHS = ["a.py", ".env", "src/b.py", "src/.c", "src/deep/d.js", "lib/src/e.js"]


@pytest.mark.parametrize(
    ("patterns", "matched"),
    [
        (["*.py"], ["a.py", "src/b.py"]),
        (["src"], ["src/b.py", "src/.c", "src/deep/d.js", "lib/src/e.js"]),
        (["src/**"], ["src/b.py", "src/.c", "src/deep/d.js"]),
        (["./src/", "!*.js"], ["src/b.py", "src/.c"]),
        (["*"], PATHS),
        ([], []),
    ],
)
def test_patterns_read_as_in_a_gitignore(patterns, matched):
    assert list(filter(matcher(patterns), PATHS)) == matched
