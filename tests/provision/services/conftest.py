import textwrap

import pytest

from pytest_reeval.spec.services import Compose


@pytest.fixture
def compose_file(compose_tool, folder):
    """Write a Compose file and the files beside it, and declare it."""

    def compose_file(text, files={}, name="shop", **options):  # noqa: B006
        written = folder(name, {"compose.yaml": textwrap.dedent(text), **files})
        return Compose(written / "compose.yaml", **options)

    return compose_file
