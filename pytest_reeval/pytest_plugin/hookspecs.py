"""The hooks that this plugin adds to pytest."""

from __future__ import annotations

from collections.abc import Mapping

import pytest


@pytest.hookspec(firstresult=True)
def pytest_reeval_config(
    config: pytest.Config, variables: Mapping[str, str], ci: bool
) -> Mapping[str, object] | None:
    """Return, from a conftest, what a `reeval.yaml` in the same folder would hold.

    `variables` holds the shell's variables, then those of that folder's `.env.local`, then those of
    its `.env`. The first to set a name wins.
    """
