import pytest

from pytest_reeval.history.scan import Scanner

KEY = "q8ZrT3vLx0PaK7mWc5Yd"


@pytest.mark.parametrize(
    ("names", "path"),
    [
        ("a/plan b/.env b/plan b/.env", "plan b/.env"),
        (r'"a/cl\303\251s.txt" "b/cl\303\251s.txt"', "clés.txt"),
    ],
)
def test_a_secret_in_a_patch_is_reported_under_its_files_real_name(names, path):
    patch = f"diff --git a/x b/x\n@@ -0,0 +1 @@\n+x\ndiff --git {names}\n@@ -0,0 +1 @@\n+{KEY}\n"

    finding = Scanner({"API_KEY": KEY}, []).finding("worktree.patch", patch.encode())

    assert finding == f"worktree.patch line 6 (in {path}): the value of API_KEY"
