import textwrap

import pytest

from pytest_reeval.cases.document import Document
from pytest_reeval.cases.reading import read_cases


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        data = content if isinstance(content, bytes) else textwrap.dedent(content).encode()
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


@pytest.fixture
def read(write):
    return lambda content: read_cases(Document(write("a.yaml", content), "a.yaml"))[0]
