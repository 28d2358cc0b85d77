"""A SQLite projection of the records. It holds nothing of its own, so it is rebuilt at need."""

from __future__ import annotations

import json
import math
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.history.rows import Row
from pytest_reeval.results.record import SCHEMA_VERSION

SCHEMA = (Path(__file__).parent / "schema.sql").read_text(encoding="utf-8")

MAX_SECONDS = 30
MAX_VALUE_BYTES = 16 * 2**20
"""What a user's query may take, and the most that it may put in one value."""

_VERSION = zlib.crc32(f"{SCHEMA_VERSION}{SCHEMA}".encode()) >> 1
_WAIT_FOR_WRITER = 600
_READS = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[Any]]
    truncated: bool


class Index:
    def __init__(self, path: Path | None) -> None:
        """With no path, it is in memory."""
        self._db = sqlite3.connect(path or ":memory:", _WAIT_FOR_WRITER, isolation_level=None)
        self._db.row_factory = sqlite3.Row

    def close(self) -> None:
        self._db.close()

    def update(self, stamps: Mapping[str, str], read: Callable[[str], Iterable[Row]]) -> None:
        """Read the runs whose stamps are new, and forget those that are gone."""
        if self._is_of_this_release() and self._stamps() == stamps:
            return
        with self._db:
            # Another process may do the work while this one waits here, so look again after.
            self._db.execute("BEGIN IMMEDIATE")
            if not self._is_of_this_release():
                self._lay_out()
            known, tables = self._stamps(), self._columns()
            if stale := [run for run, stamp in known.items() if stamps.get(run) != stamp]:
                for table in (name for name, columns in tables.items() if "run" in columns):
                    sql = f"DELETE FROM {table} WHERE run IN (SELECT value FROM json_each(?))"
                    self._db.execute(sql, [json.dumps(stale)])
            inserts = {
                table: f"REPLACE INTO {table} VALUES (:{', :'.join(columns)})"
                for table, columns in tables.items()
            }
            for run in sorted(run for run, stamp in stamps.items() if known.get(run) != stamp):
                self._db.execute(inserts["sources"], {"run": run, "stamp": stamps[run]})
                for table, values in read(run):
                    self._db.execute(inserts[table], values)

    def select(self, sql: str, **values: object) -> list[dict[str, Any]]:
        return [dict(row) for row in self._db.execute(sql, values)]

    def query(self, sql: str, values: Mapping[str, object], limit: int) -> Table:
        """Run someone else's statement, which may only read, and only this index."""
        deadline = time.monotonic() + MAX_SECONDS
        self._db.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
        self._db.set_authorizer(_authorize)
        length = self._db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        try:
            with closing(self._db.execute(sql, values)) as cursor:
                columns = [column[0] for column in cursor.description or ()]
                rows = cursor.fetchmany(limit + 1)
        except (sqlite3.Error, ValueError) as error:
            if is_corruption(error):
                raise
            advice = "Give one SELECT. For the tables and views: reeval query --schema"
            if time.monotonic() > deadline:
                advice = f"It may take {MAX_SECONDS} seconds, so narrow it."
            cause = str(error).rstrip(".").replace("not authorized", "it does more than read")
            raise ReevalError(Code.BAD_QUERY, f"the query failed: {cause}. {advice}") from None
        finally:
            self._db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, length)
            self._db.set_authorizer(None)
            self._db.set_progress_handler(None, 0)
        return Table(columns, [list(map(_plain, row)) for row in rows[:limit]], len(rows) > limit)

    def _is_of_this_release(self) -> bool:
        return bool(self._db.execute("PRAGMA user_version").fetchone()[0] == _VERSION)

    def _stamps(self) -> dict[str, str]:
        return dict(self._db.execute("SELECT run, stamp FROM sources").fetchall())

    def _columns(self) -> dict[str, list[str]]:
        tables = self.select("SELECT name FROM sqlite_master WHERE type = 'table'")
        sql = "SELECT name FROM pragma_table_info(:name)"
        return {t["name"]: [column["name"] for column in self.select(sql, **t)] for t in tables}

    def _lay_out(self) -> None:
        for old in self.select("SELECT * FROM sqlite_master WHERE type IN ('table', 'view')"):
            self._db.execute(f'DROP {old["type"]} "{old["name"]}"')
        # executescript() would commit first, and so let go of the lock.
        for statement in SCHEMA.split(";\n"):
            self._db.execute(statement)
        self._db.execute(f"PRAGMA user_version = {_VERSION}")


def is_corruption(error: Exception) -> bool:
    name = getattr(error, "sqlite_errorname", "")
    return name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


def _authorize(action: int, table: str | None, *_: object) -> int:
    # Using json_each() asks to update the schema table, which no statement is able to.
    is_harmless = action == sqlite3.SQLITE_UPDATE and table == "sqlite_master"
    return sqlite3.SQLITE_OK if action in _READS or is_harmless else sqlite3.SQLITE_DENY


def _plain(value: object) -> object:
    """As JSON can hold it."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value.hex() if isinstance(value, bytes) else value
