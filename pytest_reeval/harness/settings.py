"""Adding to an agent's own settings file, which the environment may have written first."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import tomli_w

from pytest_reeval.common.errors import Code, ReevalError

if TYPE_CHECKING:
    from pytest_reeval.sandbox.sandbox import Sandbox

_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*+")|//[^\n]*|/\*.*?\*/', re.DOTALL)


async def add_settings(sandbox: Sandbox, path: str, settings: Mapping[str, Any]) -> None:
    """Merge `settings` into a JSON or TOML file. Where both set one value, `settings` wins."""
    merged = _merged(_parse(path, await sandbox.read(path) or b""), settings)
    text = tomli_w.dumps(merged) if path.endswith(".toml") else json.dumps(merged)
    # A symlink is replaced and not followed, since it may lead into the workspace, where the change
    # would show in the diff.
    await sandbox.write({path: text.encode()}, follow="folders")


def _parse(path: str, data: bytes) -> Any:
    try:
        text = data.decode("utf-8-sig")
        if path.endswith(".toml"):
            return tomllib.loads(text)
        return json.loads(_STRING_OR_COMMENT.sub(r"\1", text).strip() or "{}")
    except (ValueError, RecursionError) as error:
        message = f"the agent's settings in {path} cannot be read ({error}). Correct that file."
        raise ReevalError(Code.SETUP_FAILED, message) from None


def _merged(theirs: Any, ours: Any) -> Any:
    if isinstance(theirs, dict) and isinstance(ours, Mapping):
        return theirs | {key: _merged(theirs.get(key), value) for key, value in ours.items()}
    if isinstance(theirs, list) and isinstance(ours, list):
        return [*(each for each in theirs if each not in ours), *ours]
    return ours
