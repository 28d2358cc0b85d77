import base64
import shutil
from pathlib import Path

import pytest

from pytest_reeval.history.liveness import hold

from ..support import git

HISTORY = Path("evals/.history")
FILES = {"transcript.jsonl": b"{}\r\n", "checks/1.log": b"ok\n"}
VALUE = "q7Zp2Lx9Vw4Rt8Km"


def kept():
    return sorted(path.name for path in HISTORY.rglob("[!.]*") if path.is_file())


@pytest.mark.parametrize(("artifacts", "count"), [("all", 3), ("failures", 2), ("none", 0)])
def test_artifacts(save, case, reeval, artifacts, count):
    id = save(case("a", ".FE"), files=FILES)
    assert reeval("record", "--artifacts", artifacts).code == 0
    assert kept() == ["1.log"] * count + [f"{id}.json"] + ["transcript.jsonl"] * count


def test_recording_twice_changes_nothing(store, save, case, reeval):
    save(case("a", "."), files=FILES)
    assert reeval("record", "--json").data["runs"][0]["new"]
    before = kept()
    assert "Already recorded" in reeval("record", "--artifacts=none").out
    shutil.rmtree(store.home)
    assert "Already recorded" in reeval("record").out
    assert kept() == before


def test_an_incomplete_run_must_be_asked_for(store, save, case, reeval):
    id = save(case("a", ".F"), ended_at=None)
    with hold(store, id):
        assert reeval("record", "--allow-incomplete", "--json").codes == ["RUN_LIVE"]
    assert reeval("record", "--json").codes == ["RUN_INCOMPLETE"]
    assert reeval("record", "--allow-incomplete", "--artifacts=none").code == 0
    shutil.rmtree(store.home)
    assert "killed: 2 of 2 attempts" in reeval("status").out


@pytest.mark.parametrize(
    ("variable", "written", "named"),
    [
        ("DEPLOY_TOKEN", VALUE.encode(), "the value of DEPLOY_TOKEN"),
        ("DEPLOY_TOKEN", base64.b64encode(VALUE.encode()), "the value of DEPLOY_TOKEN"),
        ("DECLARED", VALUE.encode(), "the value of DECLARED"),
        ("OTHER", b"ghp_" + b"a1B2" * 9, "what looks like a key or a token"),
    ],
)
def test_a_secret_stops_it(root, save, case, reeval, variable, written, named):
    (root / ".env.local").write_text(f"{variable}={VALUE}\n")
    save(case("a", "."), files={"setup.log": b"one\nkey " + written}, secret_variables=["DECLARED"])
    said = reeval("record")
    assert said.code == 2
    assert f"setup.log line 2: {named}" in said.err
    assert written.decode()[:8] not in said.err
    assert not HISTORY.exists()
    assert reeval("record", "--skip-secret-scan").code == 0


def test_a_secret_in_the_patch_leaves_only_the_patch_out(store, save, case, reeval, monkeypatch):
    id = save(case("a", "."))
    patch = f"diff --git a/.env b/.env\n--- /dev/null\n+++ b/.env\n@@ -0,0 +1 @@\n+A={VALUE}\n"
    (store.folder(id) / "worktree.patch").write_text(patch)
    monkeypatch.setenv("A_KEY", VALUE)
    said = reeval("record")
    assert said.code == 0
    assert "worktree.patch line 5 (in .env): the value of A_KEY" in said.err
    assert kept() == [f"{id}.json"]


def test_links_planted_in_the_history_are_not_followed(tmp_path, save, case, reeval):
    id, outside = save(case("a", "."), files=FILES), tmp_path / "outside"
    outside.mkdir()
    HISTORY.mkdir(parents=True)
    (HISTORY / id).symlink_to(outside)
    for name in (f"{id}.json", ".gitignore"):
        (HISTORY / name).symlink_to(outside / "written")
    assert reeval("record").code == 0
    assert list(outside.iterdir()) == []


def test_a_history_that_cannot_be_written(root, save, case, reeval):
    save(case("a", "."))
    (root / "evals").write_text("a file")
    assert reeval("record", "--json").codes == ["CANNOT_WRITE"]


def test_two_branches_merge_with_every_file_intact(root, save, case, reeval, commit):
    (root / ".gitignore").write_text("*.log\nchecks/\n")
    start = commit()
    git("config", "core.autocrlf", "input")
    for branch in ("one", "two"):
        git("switch", "--quiet", "--create", branch, start)
        reeval("record", save(case("a", "."), files=FILES))
        commit()
    git("merge", "--quiet", "--no-edit", "one")
    git("clone", "--quiet", ".", "../clone")
    data = reeval("history", "--config=../clone/reeval.yaml", "--json").data
    assert [run["recorded"] for run in data["runs"]] == [True, True]
    for name, content in FILES.items():
        found = (root.parent / "clone").rglob(name)
        assert [path.read_bytes() for path in found] == [content] * 2
