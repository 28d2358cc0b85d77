"""`reeval mcp`."""

from __future__ import annotations

import click

from pytest_reeval.cli.project_runs import ProjectRuns, reads_runs
from pytest_reeval.common.errors import Code, ReevalError


@click.command()
@reads_runs
def mcp(reader: ProjectRuns) -> None:
    """Serve this project's runs to a coding agent, read-only, by MCP on stdin and stdout."""
    try:
        from pytest_reeval.analysis.server import build
    except ModuleNotFoundError:
        message = 'reeval mcp needs version 2 of the MCP SDK. Run: pip install "mcp>=2.4"'
        raise ReevalError(Code.EXTRA_MISSING, message) from None
    build(reader.archive.store.root, reader.archive.history).run("stdio")
