import json
import os
import subprocess
import sys

import pytest

MAIN = "from pytest_reeval.cli.main import main; raise SystemExit(main())"


@pytest.fixture
def reeval(project):
    """Runs the command in a process of its own, as a user does."""

    def reeval(*words, stdin=""):
        command = [sys.executable, "-c", MAIN, *words]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True)
        assert "Traceback" not in done.stdout + done.stderr
        return done

    return reeval


@pytest.fixture
def ask(reeval):
    """The exit code and the envelope of a command."""

    def ask(*words):
        done = reeval(*words, "--json")
        return done.returncode, json.loads(done.stdout)

    return ask


@pytest.fixture(autouse=True)
def _no_accounts(monkeypatch):
    """`init` and `doctor` would notice the gateways, clouds and subscriptions of this machine."""
    makers = (
        "ANTHROPIC_",
        "OPENAI_",
        "CLAUDE_CODE_",
        "CODEX_",
        "AWS_",
        "AZURE_",
        "GOOGLE_",
        "CLOUD_",
    )
    for name in [name for name in os.environ if name.startswith(makers)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
