"""xdist's nodes, which stand for the workers on the controller, and its node manager.

Every pytest run loads this module, so it imports xdist only where that is already in use.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest


def is_remote(spec: Any) -> bool:
    """Return whether a worker with this --tx spec may have other files than the controller."""
    return bool(not spec.popen or spec.chdir or spec.via)


def has_remote_workers(node: Any) -> bool:
    return any(map(is_remote, node.nodemanager.specs))


def synced_folders(node: Any) -> list[str]:
    """Return the folders that xdist has copied to this worker."""
    return list(map(str, node.nodemanager.roots)) if is_remote(node.gateway.spec) else []


def worker_name(node: Any) -> str:
    """Return a name for messages. The whole spec is not shown, because it may set a key."""
    spec = node.gateway.spec
    address = spec.via or spec.socket or (spec.ssh and spec.ssh.split()[-1])
    return f"worker {address or node.gateway.id}"


def direct_gateway(node: Any) -> Any:
    """Return the execnet gateway that connects the controller to this worker, or to its proxy."""
    via = node.gateway.spec.via
    return node.nodemanager.group[via] if via else node.gateway


def end_worker(node: Any) -> None:
    """End a worker. xdist takes this for a crash, and gives its items to the other workers."""
    node.ensure_teardown()


def queue_reports(node: Any, reports: list[pytest.TestReport]) -> None:
    """Queue reports for the controller's main thread, as if the worker had just sent them."""
    where = {"nodeid": reports[0].nodeid, "location": reports[0].location}
    node.notify_inproc("logstart", node=node, **where)
    for report in reports:
        node.notify_inproc("testreport", node=node, rep=report)
    node.notify_inproc("logfinish", node=node, **where)


def allow_relative_paths(config: pytest.Config) -> None:
    """Let `pytest evals/` reach a remote worker, where xdist would crash on the relative path.

    This applies to every suite, because only the workers know whether it has evals. An argument
    that xdist could already handle is passed on as before.
    """
    from xdist import workermanage

    as_copied = workermanage.make_reltoroot

    def for_worker(roots: Sequence[Path], arg: str) -> str:
        path, marks, names = arg.partition("::")
        if os.path.exists(path):
            with suppress(ValueError):
                return str(as_copied(roots, [f"{Path(path).resolve()}{marks}{names}"])[0])
        # xdist has not copied this path, so it is in the worker's own checkout.
        return arg

    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    patch.setattr(
        workermanage, "make_reltoroot", lambda roots, args: [for_worker(roots, a) for a in args]
    )
