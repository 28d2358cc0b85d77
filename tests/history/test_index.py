import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from pytest_reeval.history import archive, index


@pytest.fixture
def rows(reeval):
    def rows(*words):
        said = reeval("query", *words, "--json")
        assert said.code == 0, said.out
        return said.data["rows"]

    return rows


def test_only_what_changed_is_read(store, save, case, rows, monkeypatch):
    read, load = [], archive.load
    monkeypatch.setattr(
        archive, "load", lambda path, **o: read.append(path.stem) or load(path, **o)
    )
    first, second = save(case("a", ".")), save(case("a", ".."))
    assert rows("SELECT count(*) FROM attempts") == [[3]]
    third = save(case("a", "F"))
    (store.home / f"runs/{first}.json").unlink()
    assert rows("SELECT run, counted FROM checks") == [[second, 2], [third, 1]]
    assert read == [first, second, third]
    rows("trend", "--rebuild")
    assert read[3:] == [second, third]


@pytest.mark.parametrize("fault", ["garbage", "cut", "holed", "older", "deleted"])
def test_it_rebuilds_itself(store, save, case, rows, fault):
    save(*(case(f"a{n}", "." * 20) for n in range(10)))
    before, path = rows("SELECT * FROM attempts"), store.home / "history.db"
    content = path.read_bytes()
    if fault == "older":
        with closing(sqlite3.connect(path)) as db:
            db.executescript("ALTER TABLE attempts ADD COLUMN old; PRAGMA user_version = 1")
    elif fault == "deleted":
        path.unlink()
    else:
        half = len(content) // 2
        holed = content[:half] + b"\xff" * half
        path.write_bytes({"garbage": b"x" * 9000, "cut": content[:half], "holed": holed}[fault])
    assert rows("SELECT * FROM attempts") == before


def test_it_works_where_it_cannot_be_kept(store, save, case, reeval):
    id = save(case("a", "."))
    (store.home / "history.db").mkdir()
    said = reeval("show", "--json")
    assert (said.data["runId"], said.codes) == (id, ["INDEX_NOT_KEPT"])


def test_processes_can_index_at_once(save, case):
    for _ in range(30):
        save(case("a", "....."))
    reeval = shutil.which("reeval", path=f"{sys.prefix}/bin")
    command = [reeval, "query", "SELECT count(*) AS n FROM attempts"]
    started = [subprocess.Popen(command, stdout=-1, stderr=-2, text=True) for _ in range(3)]
    assert [process.communicate()[0] for process in started] == ["n\n150\n"] * 3


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM runs",
        "UPDATE runs SET state = 'x'",
        "UPDATE sqlite_master SET sql = ''",
        "WITH a AS (SELECT 1) INSERT INTO runs (run) SELECT * FROM a",
        "CREATE TEMP TABLE t (a)",
        "DROP VIEW lift",
        "ATTACH 'made.db' AS other",
        "VACUUM INTO 'made.db'",
        "PRAGMA user_version = 3",
        "BEGIN EXCLUSIVE",
        "SELECT 1; DELETE FROM runs",
        "SELECT load_extension('made')",
        "SELECT zeroblob(1e9) || 'x'",
        "SELECT nothing FROM runs",
        "SELECT :other",
        "SELECT '\0",
        "SELECT '\udcff'",
        "lifts",
    ],
)
def test_a_query_can_only_read(root, store, save, case, reeval, rows, sql):
    save(case("a", "."))
    rows("lift")
    before = (store.home / "history.db").read_bytes()
    said = reeval("query", sql, "--json")
    assert (said.code, said.codes) == (2, ["BAD_QUERY"])
    assert (store.home / "history.db").read_bytes() == before
    assert not (root / "made.db").exists()


def test_a_query_with_no_end(save, case, reeval, monkeypatch):
    save(case("a", "."))
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"
    said = reeval("query", endless.format("i"), "--limit=2", "--json")
    assert (said.data["rows"], said.codes) == ([[1], [2]], ["ROWS_LEFT_OUT"])
    monkeypatch.setattr(index, "MAX_QUERY_SECONDS", 0)
    assert "narrow it" in reeval("query", endless.format("max(i)")).err


def test_values_and_the_run(save, case, reeval, rows):
    first, second = save(case("a", ".")), save(case("a", "."))
    assert rows("SELECT x'ff', 1e999, value FROM json_each('[3]')") == [["ff", None, 3]]
    assert rows("SELECT :run") == [[second]]
    assert rows("SELECT :run", "--run=latest~1") == [[first]]
    assert "ignores its run" in reeval("query", "SELECT 1", "--run=latest").err
    for view in archive.VIEWS:
        assert all(first in row for row in rows(view, "--run=latest~1"))
        assert view in reeval("query", "--schema").out


def test_trend_drift_and_checks(save, case, rows):
    save(case("a", "..", fingerprint={"image": "1", "judge": "j"}))
    save(case("a", "EE"))
    last = save(case("a", ".F", fingerprint={"image": "2", "eval": "new"}))
    key = ["test_e.py::a", "fake/-/fake"]
    assert rows("trend")[0] == [last, *key, "fail", 1, 2, 0.5, 1, 0, None]
    assert rows("drift") == [[last, *key, "image", "1", "2"]]
    assert rows("check_rates") == [[*key, "greets", 3, 4, 0.75, last]]
    assert [row[-2] for row in rows("failures")] == ["greets", *["the sandbox died"] * 2]


def test_flaky_needs_one_fingerprint_and_enough_attempts(save, case, rows):
    for marks, image in (("...", "1"), ("FFF", "2")):
        last = save(
            case("flaky", marks, fingerprint={"image": "1"}),
            case("changed", marks, fingerprint={"image": image}),
            case("unknown", marks),
            case("few", marks[:2], fingerprint={"image": "1"}),
            case("steady", "...", fingerprint={"image": "1"}),
        )
    assert rows("flaky") == [["test_e.py::flaky", "fake/-/fake", 3, 6, 2, last]]


def test_doubtful_attempts_are_in_each_table_and_view(save, case, rows, reeval):
    id = save(case("a", "...OOOOOOOE"), case("b", ".E"))
    assert rows("doubtful") == [[id, "test_e.py::a", "fake/-/fake", 3, 3, 7, 0.3, 1]]
    assert [row[-1] for row in rows("failures")].count("out of memory") == 7
    assert sorted(row[-2] for row in rows("trend")) == [0, 7]
    assert rows("SELECT doubtful FROM runs UNION ALL SELECT doubtful FROM evals") == [[7], [7], [0]]
    assert "9 infra errors, 7 of them doubtful" in reeval("history").out


def test_fingerprints_of_two_versions_differ_only_in_what_both_cover(save, case, rows, reeval):
    a, b = "a" * 12, "b" * 12
    save(*(case(name, "...", fingerprint={"eval": a}) for name in ("same", "other")))
    second = save(
        case("same", "FFF", fingerprint={"eval": a + a}),
        case("other", "FFF", fingerprint={"eval": b + a}),
    )
    assert reeval("compare", "latest~1", "latest").out.count("changed: ") == 1
    third = save(case("same", "FFF", fingerprint={"eval": a + b}))

    assert [row[:2] for row in rows("drift")] == [
        [third, "test_e.py::same"],
        [second, "test_e.py::other"],
    ]
    assert rows("flaky") == [["test_e.py::same", "fake/-/fake", 3, 6, 2, second]]
