"""The public names and their examples, as the tests of their docstrings and types need them."""

import inspect
import re
import textwrap

import pytest

import pytest_reeval
import pytest_reeval.testing

EXAMPLE = re.compile(r"^Example:\n *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="session")
def examples():
    """The example of each public name and of each of its members that has one, by name."""
    found = {}
    for package in (pytest_reeval, pytest_reeval.testing):
        for name in package.__all__:
            value = getattr(package, name)
            members = {f"{name}.{key}": each for key, each in vars(value).items() if key[0] != "_"}
            for label, each in {name: value, **members}.items():
                if example := EXAMPLE.search(inspect.cleandoc(each.__doc__ or "")):
                    found[label] = textwrap.dedent(example[1])
    return found
