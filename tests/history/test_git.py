import shutil
from pathlib import Path

import pytest

from pytest_reeval.common.errors import ReevalError
from pytest_reeval.history import git as repository

from ..support import git


def contents(folder):
    return {
        path.relative_to(folder): (path.read_bytes(), path.lstat().st_mode & 0o170100)
        for path in folder.rglob("*")
        if path.is_file() and not {".git", ".reeval"} & set(path.relative_to(folder).parts)
    }


@pytest.fixture
def start_run(root, store, save, case):
    def start_run(**fields):
        sha, _ = repository.head(root)
        patch = repository.uncommitted(root, sha, root / "evals/.history")
        id = save(case("a", "."), sha=sha, git_dirty=bool(patch), **fields)
        (store.folder(id) / "worktree.patch").write_bytes(patch)
        return store.folder(id) / "worktree.patch"

    return start_run


def test_head(root, commit, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(root.parent))
    assert repository.head(root) == (None, None)
    git("init", "--quiet", "--initial-branch=feature/é")
    assert repository.head(root) == (None, None)
    sha = commit()
    assert repository.head(root) == (sha, "feature/é")
    git("switch", "--quiet", "--detach")
    assert repository.head(root) == (sha, None)
    monkeypatch.setenv("PATH", "")
    assert repository.head(root) == (None, None)


def test_a_checkout_has_every_kind_of_change(root, commit, start_run, reeval):
    for name in ("edited", "staged", "deleted", "moved", "script", "to folder"):
        Path(name).write_text(f"{name}\n")
    commit()
    git("config", "diff.noprefix", "true")
    Path("edited").write_bytes(b"crlf\r\nno end")
    Path("staged").write_text("new\n")
    git("add", "staged")
    git("mv", "moved", "there")
    Path("deleted").unlink()
    Path("script").chmod(0o755)
    Path("to folder").unlink()
    Path("to folder").mkdir()
    Path("to folder/né w*").write_bytes(bytes(range(256)))
    Path("empty").touch()
    Path("link").symlink_to("edited")
    expected, untouched = contents(root), contents(root / ".git")
    start_run()
    assert contents(root / ".git") == untouched
    Path("edited").write_text("later")
    assert reeval("checkout", "latest", "../copy").code == 0
    assert contents(root.parent / "copy") == expected


def test_what_is_no_change(root, commit):
    Path(".gitignore").write_text("ignored\n")
    sha = commit()
    for name in ("ignored", "evals/.history/a.json", "__pycache__/a.pyc", "a/__pycache__/a.pyc"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("x")
    git("init", "--quiet", "nested")
    Path("nested/file").write_text("x")
    assert repository.uncommitted(root, sha, root / "evals/.history") == b""


def test_a_large_file_is_refused_unread(root, commit):
    sha = commit()
    with open("large", "wb") as file:
        file.truncate(2**35)
    with pytest.raises(ReevalError, match="over 16 MB"):
        repository.uncommitted(root, sha, root / "history")
    Path("large").unlink()


def test_a_project_below_the_top(root, commit, start_run, reeval, monkeypatch):
    monkeypatch.chdir(root.parent)
    commit()
    Path("beside").write_text("x")
    monkeypatch.chdir(root)
    start_run()
    assert "cd ../copy/my projé" in reeval("checkout", "latest", "../copy").out
    assert (root.parent / "copy/beside").exists()


@pytest.mark.parametrize(
    "patch",
    [None, "not a patch", "--- /dev/null\n+++ b/../escaped\n@@ -0,0 +1 @@\n+x\n"],
    ids=["missing", "damaged", "leads outside"],
)
def test_no_worktree_is_made_without_its_patch(root, commit, start_run, reeval, patch):
    commit()
    Path("new").write_text("x")
    path = start_run()
    path.write_text(patch) if patch else path.unlink()
    said = reeval("checkout", "latest", "../copy")
    assert (said.code, "--no-patch" in said.err) == (2, True)
    assert [each.name for each in root.parent.iterdir()] == [root.name]
    assert len(git("worktree", "list").splitlines()) == 1
    assert reeval("checkout", "--no-patch").code == 0


def test_a_checkout_overwrites_nothing(store, commit, start_run, reeval):
    commit()
    start_run()
    assert reeval("checkout").code == 0
    assert "already there" in reeval("checkout").err
    shutil.rmtree(store.home / "checkouts")
    assert reeval("checkout").code == 0


def test_a_commit_that_is_not_here(save, case, commit, reeval):
    commit()
    save(case("a", "."), sha="a" * 40), save(case("a", "."))
    assert "outside git" in reeval("checkout").err
    assert "git fetch origin aaaa" in reeval("checkout", "latest~1").err


def test_a_submodule_that_moved_does_not_spoil_the_patch(root, commit, start_run, reeval):
    git("init", "--quiet", "inner")
    git("-C", "inner", "commit", "--allow-empty", "--message=one")
    commit()
    git("-C", "inner", "commit", "--allow-empty", "--message=two")
    Path("new").write_text("x")
    start_run()
    assert reeval("checkout", "latest", "../copy").code == 0
    assert (root.parent / "copy/new").exists()


def test_in_a_git_hook_a_project_in_a_subfolder_has_no_false_changes(root, commit, monkeypatch):
    Path("app").mkdir()
    Path("app/a.txt").write_text("a\n")
    sha = commit()
    monkeypatch.setenv("GIT_DIR", str(root / ".git"))

    assert repository.uncommitted(root / "app", sha, root / "app/history") == b""
