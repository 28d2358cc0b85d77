import random

import pytest
import yaml

from pytest_reeval.common import datafile
from pytest_reeval.common.errors import Code, ReevalError


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "f").write_bytes(content if isinstance(content, bytes) else content.encode())
        return datafile.read_yaml(tmp_path / "f", "reeval.yaml")

    return read


def test_a_file_saved_on_windows_reads_the_same(read):
    assert read("\ufeffa: é\r\nb: |\r\n  x\r\n  y\r\n") == {"a": "é", "b": "x\ny\n"}


@pytest.mark.parametrize("text", ["01234", "22:22", "1:30.5", "0x1F", "+15550100", "2026-01-31"])
def test_what_only_looks_like_a_number_stays_as_written(read, text):
    assert read(f"a: {text}") == {"a": text}


def test_numbers_are_numbers(read):
    assert read("[0, -3, 50_000, 0.5, .5, -1.0e+3]") == [0, -3, 50_000, 0.5, 0.5, -1000]


def test_anchors_and_merges_work(read):
    assert read("a: &a {x: 1, y: 1}\nb: {<<: *a, y: !!str 2}")["b"] == {"x": 1, "y": "2"}


LONG = f"a: &a {'x' * 10**6}\n"
BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "told"),
    [
        ("a: 1\na: 2", 'at line 2: the key "a" is set twice'),
        ("a: 1\n---\nb: 2", "expected a single document"),
        ("a:\n\tb: 2", "Line 2 has a tab"),
        ("a:\xa01\nb: 2", "Line 1 has a no-break space"),
        ("tags: [!slow]", "Put quotes around it"),
        ("a: !hunter2 ", "Put quotes around it"),
        ("a: *hunter2", "Put quotes around it"),
        ("a: !!bool x", "Put quotes around it"),
        pytest.param("a: " + "1" * 5000, "is not valid YAML", id="digits"),
        ("a: 1".encode("utf-16"), "is not UTF-8"),
        ("&a [*a]", "has more than"),
        pytest.param(BOMB, "has more than 200,000 values", id="aliases"),
        pytest.param(LONG + "b: [" + "*a," * 5000 + "]", "000 characters", id="long text"),
        pytest.param(LONG + "b: &b [*a]\nc: [" + "*b," * 99 + "]", "000 characters", id="nested"),
        pytest.param(LONG + "b: [" + "{*a : 1}," * 99 + "]", "000 characters", id="long key"),
        pytest.param("[" * 5000, "or 50 levels", id="deep"),
        pytest.param("#" * (datafile.MAX_BYTES + 1), "is larger than 2 MB", id="large"),
    ],
)
def test_a_refusal_is_one_line(read, content, told):
    with pytest.raises(ReevalError, match=told) as caught:
        read(content)
    assert caught.value.code is Code.BAD_CONFIG
    assert "\n" not in caught.value.message
    assert "hunter2" not in caught.value.message


def test_the_limits_count_what_aliases_expand_to(read, monkeypatch):
    def size(value):
        return 1 + sum(map(size, value)) if isinstance(value, list) else 1

    def depth(value):
        return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0

    monkeypatch.setattr(datafile, "MAX_VALUES", 60)
    monkeypatch.setattr(datafile, "MAX_DEPTH", 5)
    chance, accepted = random.Random(1), 0
    for _ in range(300):
        made = ["x"]
        for _ in range(chance.randint(1, 9)):
            made.append(chance.choices(made[-3:], k=chance.randint(1, 4)))
        value = made[-1]
        if size(value) <= 60 and depth(value) <= 5:
            accepted += 1
            assert read(yaml.safe_dump(value)) == value
        else:
            with pytest.raises(ReevalError, match="has more than"):
                read(yaml.safe_dump(value))
    assert 50 < accepted < 250


def test_any_text_is_read_or_refused(read):
    chance = random.Random(2)
    pieces = [
        *"-:[]{},?|>#'\"\n\t =~%",
        "a",
        "1",
        "&a ",
        "*a",
        "<<",
        "!!",
        "0x",
        ": ",
        "\n  ",
        "\\",
    ]
    refusals = []
    for _ in range(1500):
        try:
            read("".join(chance.choices(pieces, k=chance.randint(1, 12))))
        except ReevalError as error:
            refusals.append(error.message)
    assert len(refusals) > 100
    assert not [message for message in refusals if "\n" in message]
