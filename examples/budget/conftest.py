"""Serves the judge's model on this machine. With a real judge, delete this file."""

import os
from contextlib import ExitStack

from pytest_reeval.testing import ScriptedModel


def pytest_configure(config):
    servers = ExitStack()
    config.add_cleanup(servers.close)
    os.environ["JUDGE_URL"] = servers.enter_context(ScriptedModel(score=0.9)).url
