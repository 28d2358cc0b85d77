import pytest

from pytest_reeval.analysis.recent_runs import RecentRuns
from pytest_reeval.history.archive import Archive

from ..history.conftest import case, make_run, reeval, root, save, store, version_1  # noqa: F401
from ..judge.conftest import provider  # noqa: F401


@pytest.fixture
def latest(root):  # noqa: F811
    """The last run that was saved, and its past."""

    def latest():
        with Archive(root, root / "evals/.history") as archive:
            stored = archive.open()
        return stored, RecentRuns.before(stored.run, archive.store, archive.history)

    return latest
