import copy
import json
import random
import shutil

import pytest

from pytest_reeval.history import stored as module
from pytest_reeval.history.stored import load

COMMANDS = ["show", "show --md", "status", "history", "query drift", "export"]


def test_a_version_1_record_opens(version_1, reeval):
    """The fixture is never made again: every release must read these same bytes."""
    said = reeval("show", "--json")
    assert (said.data["schemaVersion"], said.codes) == (1, [])
    summary = {key: said.data["summary"][key] for key in ("attempts", "pass", "fail", "skipped")}
    assert summary == {"attempts": 11, "pass": 5, "fail": 5, "skipped": 1}
    assert [row[-1] for row in reeval("query", "lift", "--json").data["rows"]] == ["helped"]
    assert len(reeval("export", "--json").data["files"]) == 10
    assert [reeval(*command.split()).code for command in COMMANDS] == [0] * len(COMMANDS)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:200], "Invalid JSON"),
        (lambda text: "", "Invalid JSON"),
        (lambda text: "[" * 100_000, "Invalid JSON"),
        (lambda text: f"<<<<<<< HEAD\n{text}\n=======\n>>>>>>> b\n", "merge conflict markers"),
        (lambda text: text.replace('"runId": "', '"runId": "../../'), "runId"),
        (lambda text: text.replace('"gitSha": null', '"gitSha": "--orphan"'), "gitSha"),
        (lambda text: text.replace('"n": 1', f'"n": {2**70}'), "too large"),
        (lambda text: text.replace(':00Z"', ':00"'), "no zone"),
        (lambda text: text.replace('"outcome": "pass"', '"outcome": 1'), "evals.0.outcome"),
    ],
)
def test_a_damaged_record_is_skipped_with_a_warning(store, save, case, reeval, damage, cause):
    good, bad = save(case("a", ".")), save(case("a", "."))
    path = store.home / f"runs/{bad}.json"
    whole = path.read_text()
    path.write_text(damage(whole))
    for _ in ("while it is indexed", "from the index"):
        said = reeval("show")
        assert (said.code, good in said.out) == (0, True)
        assert said.err.startswith(f"warning: skipped .reeval/runs/{bad}.json")
        assert cause in said.err
    path.write_text(whole)
    assert reeval("show", "--json").data["runId"] == bad


def test_a_newer_record_says_so(version_1, reeval):
    version_1.write_text('{"schemaVersion": 2, "evals": "of another shape"}')
    assert reeval("history", "--json").codes == ["NEWER_RECORD"]
    said = reeval("show", version_1.stem)
    assert said.code == 2
    assert "has schema version 2, and this release reads up to 1. Upgrade" in said.err


def test_a_bom_crlf_and_unknown_fields_change_nothing(version_1, reeval):
    before = reeval("show")
    text = version_1.read_text().replace("{", '{"later": 1,', 1)
    version_1.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert reeval("show") == before


def test_a_record_over_the_limit_is_refused(version_1, reeval, monkeypatch):
    monkeypatch.setattr(module, "MAX_BYTES", 100)
    assert "larger than the limit" in reeval("history").err


def test_no_edit_of_a_record_gives_a_traceback(version_1, save, reeval):
    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    rng, whole = random.Random(0), json.loads(version_1.read_text())
    other = version_1.with_stem("0")
    other.write_text(json.dumps(whole | {"runId": "0"}))
    for _ in range(40):
        record = copy.deepcopy(whole) | rng.choice([{}, {"endedAt": None}])
        for parent, key in rng.sample(list(places(record)), 4):
            odd = {str: ["", "\0", "../.."], int: [-1, 0, 10**30], float: [-1, 1e308], list: [[]]}
            parent[key] = rng.choice(odd.get(type(parent[key]), [parent[key]]))
        version_1.write_text(json.dumps(record))
        for command in ("show", "status", "history", "compare"):
            assert reeval(command).code in (0, 2)


def test_a_killed_run_has_the_attempts_that_it_finished(store, save, case, reeval):
    id = save(case("a", ".F.."), ended_at=None)
    _, _, third, fourth = sorted(store.folder(id).rglob("attempt.json"))
    third.write_text("{")
    fourth.unlink()
    said = reeval("show", "--json")
    assert said.codes == ["RUN_INCOMPLETE"]
    assert said.data["evals"][0]["cells"][0]["passRate"] == 0.5
    assert "killed: 2 of 4 attempts ended" in reeval("status").out
    assert f"reeval run --resume {id}" in reeval("status").out


class TestPathsStayInTheFolder:
    @pytest.fixture
    def outside(self, tmp_path):
        (tmp_path / "outside").mkdir()
        (tmp_path / "outside/transcript.jsonl").write_text('{"type": "prompt", "text": "private"}')
        return tmp_path / "outside"

    def test_names(self, version_1, outside):
        stored = load(version_1, is_live=False)
        assert stored.read("summary.md")
        for folder in (str(outside), "../../../../outside", "..", "\0", "x" * 5000):
            assert stored.read(f"{folder}/transcript.jsonl") is None
            assert stored.files(folder) == []
        assert stored.read(f"../{version_1.name}") is None

    @pytest.mark.parametrize("link", ["a file", "a folder", "the run's folder", "a loop"])
    def test_links(self, version_1, outside, link):
        stored = load(version_1, is_live=False)
        attempt = next(stored.run.attempts)
        assert list(stored.transcript(attempt))
        attempt.folder = "." if link == "the run's folder" else "new"
        folder = stored.folder / attempt.folder
        if link == "a file":
            folder.mkdir()
            (folder / "transcript.jsonl").symlink_to(outside / "transcript.jsonl")
        else:
            shutil.rmtree(folder, ignore_errors=True)
            folder.symlink_to(folder if link == "a loop" else outside)
        assert list(stored.transcript(attempt)) == []
        assert stored.files(attempt.folder) == []

    def test_a_record_that_is_a_link(self, version_1, outside, reeval):
        version_1.symlink_to(version_1.rename(outside / version_1.name))
        assert "not a plain file" in reeval("history").err
