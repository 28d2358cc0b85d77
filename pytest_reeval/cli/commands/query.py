"""`reeval query`."""

from __future__ import annotations

from collections.abc import Iterator

import click

from pytest_reeval.cli.project_runs import ProjectRuns, reads_runs
from pytest_reeval.common.errors import WarningCode
from pytest_reeval.common.text import one_line, plural
from pytest_reeval.history.archive import VIEWS
from pytest_reeval.history.index import SCHEMA, Table


@click.command()
@click.argument("sql", required=False, metavar="[SQL or VIEW]")
@click.option("--run", metavar="RUN", help="Bind :run to this run's id, or narrow a view to it.")
@click.option("--limit", default=100, type=click.IntRange(1, 10**9), help="Rows to show (100).")
@click.option("--schema", is_flag=True, help="Print the tables and the views.")
@click.option("--rebuild", is_flag=True, help="Read every record again first.")
@reads_runs
def query(
    reader: ProjectRuns, sql: str | None, run: str | None, limit: int, schema: bool, rebuild: bool
) -> None:
    """Ask about all runs, with one read-only SQLite statement or the name of a view."""
    output, archive = reader.output, reader.archive
    if rebuild:
        archive.forget_index()
        output.say(f"Indexed {plural(len(archive.select('SELECT run FROM runs')), 'run')}.")
    if schema or sql is None:
        output.data = {"views": VIEWS, "schema": SCHEMA}
        output.say(SCHEMA if schema else "\n".join(f"{v:<12} {text}" for v, text in VIEWS.items()))
        output.say('Next: reeval query VIEW, or reeval query "SELECT * FROM runs"')
        return
    table = archive.query(sql, run=run, limit=limit)
    output.data = vars(table)
    if not output.as_json:
        output.say("\n".join(_aligned(table)) if table.rows else "No rows.")
    if table.truncated:
        output.warn(WarningCode.ROWS_LEFT_OUT, f"there are more than {limit} rows. Raise --limit.")


def _aligned(table: Table) -> Iterator[str]:
    rows = [[_text(value) for value in row] for row in (table.columns, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    return "-" if value is None else one_line(str(value))
