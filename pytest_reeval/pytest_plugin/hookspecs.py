"""The hooks that this plugin adds to pytest."""

from __future__ import annotations

from collections.abc import Mapping

import pytest


@pytest.hookspec(firstresult=True)
def pytest_reeval_config(
    config: pytest.Config, variables: Mapping[str, str], ci: bool
) -> Mapping[str, object] | None:
    """In a conftest, give what a `reeval.yaml` in the same folder would hold.

    `variables` are the shell's, over that folder's `.env.local`, over its `.env`.
    """
