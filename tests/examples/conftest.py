import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(project):
    def copy(name):
        (project.root / "reeval.yaml").unlink()
        left_by_runs = shutil.ignore_patterns(".reeval", "demo", "__pycache__")
        shutil.copytree(EXAMPLES / name, project.root, dirs_exist_ok=True, ignore=left_by_runs)
        return project

    return copy
