"""`reeval capabilities`, which lists what scripts and agents can rely on."""

from __future__ import annotations

from importlib.metadata import version
from typing import Any

import click

from pytest_reeval.cli.main import COMMANDS
from pytest_reeval.cli.output import CommandOutput
from pytest_reeval.common.errors import Code, WarningCode
from pytest_reeval.results.record import SCHEMA_VERSION
from pytest_reeval.spec.declared import registered

EXIT_CODES = {
    0: "Every gate held.",
    1: "A gate or an ordinary test failed, or a budget stopped the run.",
    2: "No eval could run: config, usage, credentials, Docker, the budget, or an empty selection.",
    3: "An infra error, and no failure.",
    130: "Ctrl-C.",
    143: "SIGTERM.",
}


@click.command()
@click.pass_obj
def capabilities(output: CommandOutput) -> None:
    """List the commands, the exit codes, and the codes of errors and warnings."""
    output.data = {
        "version": version("pytest-reeval"),
        "schemaVersion": SCHEMA_VERSION,
        "commands": [{"name": name, "help": line} for name, (_, line) in COMMANDS.items()],
        "harnesses": sorted(registered("pytest_reeval.harnesses")),
        "sandboxes": sorted(registered("pytest_reeval.sandboxes")),
        "exitCodes": [{"code": code, "meaning": meaning} for code, meaning in EXIT_CODES.items()],
        "errorCodes": [
            {"code": c.name, "exit": c.exit, "retryable": c.retryable, "meaning": c.meaning}
            for c in Code
        ],
        "warningCodes": [
            {"code": code.name, "retryable": False, "meaning": code.value} for code in WarningCode
        ],
    }
    tables: dict[str, dict[Any, str]] = {
        "Commands": {name: line for name, (_, line) in COMMANDS.items()},
        "Exit codes": EXIT_CODES,
        "Errors": {
            c.name: f"exit {c.exit}{', retryable' * c.retryable}: {c.meaning}" for c in Code
        },
        "Warnings": {code.name: code.value for code in WarningCode},
    }
    for title, rows in tables.items():
        output.say(title)
        for name, text in rows.items():
            output.say(f"  {name:<20} {text}")
