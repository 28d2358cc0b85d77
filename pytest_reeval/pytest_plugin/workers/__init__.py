"""Running under xdist, whose workers share no files with their controller.

This module is loaded by every pytest run, so it imports the rest only for an eval.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import pytest

from pytest_reeval.pytest_plugin import heap, options


def prepare(config: pytest.Config, specs: Sequence[Any]) -> None:
    if any(map(_is_remote, specs)):
        from pytest_reeval.pytest_plugin.workers.paths import pass_on_paths

        pass_on_paths(config)


def equip(node: Any) -> None:
    """Give a worker that is about to start its ways to the controller."""

    def answer(question: Any) -> None:
        from pytest_reeval.pytest_plugin.workers.queries import ControllerQueries

        queries.send(ControllerQueries.of(node.config).answer(*question))

    queries = node.gateway.newchannel()
    queries.setcallback(answer)
    nodes = node.nodemanager
    synced = nodes.roots if _is_remote(node.gateway.spec) else ()
    node.workerinput["reeval"] = {
        "channel": node.gateway.newchannel(),
        "queries": queries,
        "allow_unsandboxed": options.allows_unsandboxed(node.config),
        "controller_pid": os.getpid(),
        "rootdir": str(node.config.rootpath),
        "synced": [str(root) for root in synced],
        # A remote worker can use nothing that another has prepared, nor they what it has.
        "apart": any(map(_is_remote, nodes.specs)),
    }


def _is_remote(spec: Any) -> bool:
    return bool(not spec.popen or spec.chdir or spec.via)


def receive_greeting(node: Any, collected: int) -> None:
    """A worker that has met an eval says so before it reports its collection."""
    channel = node.workerinput["reeval"]["channel"]
    try:
        greeting = channel.receive(timeout=0)
    except (channel.TimeoutError, EOFError):
        return
    with heap.paused():
        from pytest_reeval.pytest_plugin.workers.controller import Workers

        Workers.of(node.config).greet(node, channel, greeting, collected)
        heap.set_aside()  # The controller runs no test that could mind.
