import argparse
import base64
import codecs
import hashlib
import html
import inspect
import json
import random
import re
import shlex
import shutil
import string
import subprocess
import textwrap
from itertools import pairwise
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_reeval.results.redaction import REDACTED, Redactor
from pytest_reeval.results.redaction.redactor import MAX_NESTING
from pytest_reeval.results.redaction.search import Search

from ...seeded import seeded

BASE62 = string.ascii_letters + string.digits


def token(seed, size=40, alphabet=BASE62):
    return "".join(random.Random(seed).choices(alphabet, k=size))


def hiding(value):
    return Redactor({"VALUE": value}, declared=["VALUE"])


def left_over(masked):
    """How many letters and digits survived."""
    return sum(map(str.isalnum, masked.replace(REDACTED, "")))


KEY = token(0)
VALUES = [
    KEY,
    "sk-ant-api03-" + token(1, 95, BASE62 + "-_"),
    token(2, 40, BASE62 + "+/"),
    token(3, 32, "0123456789abcdef"),
    token(4, 24, BASE62 + string.punctuation),
    "correct horse battery staple",
    "hunter22",
    "p@$$w'rd!",
    "pässwörd-ñ-Пароль",
]
FORMS = {
    "raw": str,
    "upper": str.upper,
    "lower": str.lower,
    "reversed": lambda s: s[::-1],
    "rot13": lambda s: codecs.encode(s, "rot13"),
    "json": json.dumps,
    "repr": repr,
    "bytes": lambda s: repr(s.encode())[1:],
    "shell": shlex.quote,
    "html": html.escape,
    "url": quote,
    "url, all": lambda s: quote(s, safe=""),
    "form": quote_plus,
    "spaced": " ".join,
    "one per line": "\n".join,
    "base64": lambda s: base64.b64encode(s.encode()).decode(),
    "base64url": lambda s: base64.urlsafe_b64encode(s.encode()).decode().rstrip("="),
    "base64 in a url": lambda s: quote(base64.b64encode(s.encode()), safe="="),
    "base32": lambda s: base64.b32encode(s.encode()).decode(),
    "hex": lambda s: s.encode().hex(),
    "hex, spaced": lambda s: s.encode().hex(" ").upper(),
    "hex, escaped": lambda s: "".join(f"\\x{byte:02x}" for byte in s.encode()),
    "decimal": lambda s: str(list(s.encode())),
}


@pytest.mark.parametrize("form", FORMS)
def test_nothing_is_left_of_a_value_in_any_form(form):
    for value in VALUES:
        before, masked, after = hiding(value).text(f"got\t{FORMS[form](value)}\tok").split("\t")
        assert (before, left_over(masked), after) == ("got", 0, "ok"), masked


@pytest.mark.parametrize(
    "spread",
    [
        lambda s: "\r\n".join(textwrap.wrap(s, 5)),
        lambda s: json.dumps("\n".join(s)),
        lambda s: json.dumps(json.dumps("\n".join(s))),
        lambda s: str(list(s)),
        lambda s: "-".join(s),
        lambda s: "\x1b[01;31m\x1b[K".join(textwrap.wrap(s, 3)),
        lambda s: repr(s.encode("utf-16-le"))[1:].removesuffix("\\x00'"),
    ],
)
def test_separators_hide_nothing(spread):
    assert left_over(hiding(KEY).text(spread(KEY))) == 0


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16(encoding):
    for value in VALUES:
        masked = hiding(value).data(f"a {value} z".encode(encoding))
        assert masked.replace(b"\0", b"") == b"a [REDACTED] z"


@pytest.mark.parametrize("to_text", [base64.b64encode, base64.urlsafe_b64encode, base64.b32encode])
@pytest.mark.parametrize("skip", range(5))
def test_encoded_at_any_alignment_and_wrapped(to_text, skip):
    for value in VALUES:
        encoded = to_text(b"x" * skip + value.encode() + b"\n").decode()
        masked = hiding(value).text("\n".join(re.findall(".{1,7}", encoded)))
        assert left_over(masked) <= len(to_text(b"x" * skip).rstrip(b"=")) + 3


@pytest.mark.parametrize(
    "command",
    ["xxd", "xxd -p", "xxd -i", "hexdump", "hexdump -C", "od", "od -c", "od -b", "od -An -tx1"],
)
@pytest.mark.parametrize("size", [12, 40])
def test_dumps_do_not_depend_on_the_secret(command, size):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"{command} is not installed")

    def masked_dump(value, skip):
        data = f"{'.' * skip}{value}{'.' * 20}".encode()
        dump = subprocess.run(command.split(), input=data, capture_output=True, check=True).stdout
        return hiding(value).data(dump)

    # Dumps of byte pairs mix a byte at either end with its neighbour, so those two are shared.
    one, other = (f"a{token(seed, size - 2)}z" for seed in (5, 6))
    for skip in (0, 3, 9, 14):
        assert masked_dump(one, skip) == masked_dump(other, skip)


def test_bash_quoting():
    for value in VALUES[:-1]:
        script = ["bash", "-c", 'printf %q "$1"', "-", value]
        assert left_over(hiding(value).text(subprocess.check_output(script, text=True))) == 0


@pytest.mark.parametrize("seed", range(12))
def test_every_fragment_of_a_random_value(seed):
    value = token(seed, 60, BASE62 + "-_+/")
    redactor = hiding(value)
    for at in range(len(value) - 7):
        assert redactor.text(" " * (at % 4) + value[at : at + 8]).strip() == REDACTED
        assert redactor.text(value[at : at + 7]) == value[at : at + 7]


def test_a_long_value_whole_and_in_part():
    value = token(0, 3001)
    redactor = hiding(value)
    assert redactor.text("\n".join(textwrap.wrap(value, 64))) == REDACTED
    assert redactor.text(value[1002:1103]) == value[1002:1008] + REDACTED + value[1100:1103]


@pytest.mark.parametrize("value", [KEY, "correct-horse-battery-staple-and-then-some"])
def test_a_failed_assert_as_pytest_shortens_it(value):
    with pytest.raises(AssertionError) as failure:
        assert value == value[:20] + "?" + value[21:]
    assert value[:8] in str(failure.value)
    masked = hiding(value).text(str(failure.value))
    assert not [at for at in range(len(value) - 7) if value[at : at + 8] in masked]


@pytest.mark.parametrize(
    ("variables", "declared", "masked"),
    [
        ({"PIN": "x7q2"}, ["PIN"], True),
        ({"PIN": "x7q"}, ["PIN"], True),
        ({"PIN": "x7q2-m4k9"}, ["UNSET"], False),
        ({"MY_TOKEN": "x7q2m4k9"}, [], True),
        ({"MY_TOKEN": "x7q2m4k"}, [], False),
        ({"AWS_SECRET": "/" + KEY}, [], True),
        ({"SSH_KEY_PATH": "/home/me/.ssh/id_ed25519"}, [], False),
        ({"GOOGLE_APPLICATION_CREDENTIALS": __file__}, [], False),
        ({"KEYBOARD_LAYOUT": "us-international"}, [], False),
    ],
)
def test_which_variables_are_masked(variables, declared, masked):
    [value] = variables.values()
    assert Redactor(variables, declared).text(value) == (REDACTED if masked else value)


def test_a_value_saved_with_a_line_ending():
    assert Redactor({"A_KEY": "x7q2m4k9\r\n"}).text("x7q2m4k9!") == "[REDACTED]!"


@pytest.mark.parametrize(
    ("value", "innocent"),
    [
        (VALUES[1], "keys start with sk-ant-api03-"),
        ("github_pat_" + KEY, "a github_pat_ token"),
        ("my-test-password-123", "enter your Password, or test password_reset"),
        ("MyPassword123", "wrong password"),
        ("test-secret-" + KEY, "the client-secret of a test secret"),
        (f"postgres://app:{KEY}@localhost:5432/production", "postgres://localhost:5432 production"),
        (f"https://hooks.example.com/{KEY}", "see https://hooks.example.com/"),
        (f"0000000000{KEY}--------", "index 0000000000 ------------"),
        (
            json.dumps({"type": "account", "secret": KEY}, indent=2),
            '{\n  "type": "a",\n  "secret": 1',
        ),
        ("123456", "at 12:34:56"),
        ("thes", "the state stays"),
        ("postgres1-" + KEY, "image: postgres:16"),
        ("postgres_password_" + KEY, "POSTGRES_PASSWORD"),
        ("django-insecure-" + KEY, "keys that start with django-insecure-"),
    ],
)
def test_what_a_value_shares_with_innocent_text_stays(value, innocent):
    assert hiding(value).text(f"{innocent}: {value}") == f"{innocent}: {REDACTED}"


def test_clean_text_is_untouched():
    rng = random.Random(0)
    hashes = "\n".join(hashlib.sha256(b"%d" % n).hexdigest() for n in range(2000))
    noise = base64.encodebytes(rng.randbytes(200_000)).decode()
    numbers = str([rng.random() for _ in range(5000)])
    clean = inspect.getsource(argparse) + hashes + noise + numbers
    assert Redactor({f"KEY_{n}": value for n, value in enumerate(VALUES)}).text(clean) == clean


@pytest.mark.parametrize(
    "shape",
    [
        "sk-ant-api03-" + token(7, 95, BASE62 + "-_"),
        "sk-proj-" + token(7, 120, BASE62 + "-_"),
        "sk-or-v1-" + token(7, 64, "0123456789abcdef"),
        "sk_live_" + token(7, 24),
        "ghp_" + token(7, 36),
        "github_pat_" + token(7, 82),
        "glpat-" + token(7, 20),
        "npm_" + token(7, 36),
        "hf_" + token(7, 34),
        "xai-" + token(7, 80),
        "xoxb-1" + token(7, 40),
        "AIza" + token(7, 35),
        "AKIA" + token(7, 16, string.ascii_uppercase),
        f"eyJ{token(7)}.eyJ{token(8)}.{token(9)}",
        "-----BEGIN RSA " + f"PRIVATE KEY-----\n{token(7, 64)}\n{token(8, 9)}=\n",
    ],
    ids=lambda shape: shape[:7],
)
def test_known_shapes_need_no_variable(shape):
    assert Redactor({}).text(f'key="{shape}"') == 'key="[REDACTED]"'


def test_lookalikes_of_known_shapes_stay():
    text = f"task-{KEY} sk-learn-is-a-library-for-machine-learning npm_config_registry ASIA"
    assert Redactor({}).text(text) == text


@pytest.mark.parametrize(
    "unit", ["eyJ", "sk-", " sk-a", "\\", " ", "\n000", "\x1b[", KEY[:7] + "?"]
)
def test_long_repetitions_do_not_stall(unit):
    text = unit * 100_000
    assert hiding(KEY).text(text) == text


@seeded(60)
@given(st.text(st.characters(exclude_categories=())), st.text(min_size=4), st.text())
def test_any_value_in_any_text(before, value, after):
    masked = hiding(f"<{value}>").text(f"{before}<{value}>{after}")
    assert REDACTED in masked
    assert f"<{value}>" not in masked


@seeded(60)
@given(st.binary(), st.binary())
def test_bytes_around_a_value_are_kept(before, after):
    masked = hiding(KEY).data(before + KEY.encode() + after)
    assert masked == before + REDACTED.encode() + after


@seeded(60)
@given(st.lists(st.text("ab", min_size=8, max_size=11), max_size=30), st.text("abAB", min_size=40))
def test_search_agrees_with_brute_force(needles, text):
    spans = Search(map(str.encode, needles)).find(text.encode())
    hits = [(at, n) for n in needles for at in range(len(text)) if text.lower().startswith(n, at)]
    covered = {at for start, end in spans for at in range(start, end)}
    assert covered == {at + step for at, needle in hits for step in range(len(needle))}


def test_json_keeps_its_shape_and_leaves_the_original():
    value = {"n": 1, "ok": None, KEY: [1.5, True, {"out": f"a {KEY} b", "empty": ""}], "t": ("x",)}
    assert hiding(KEY).json(value) == {
        "n": 1,
        "ok": None,
        REDACTED: [1.5, True, {"out": "a [REDACTED] b", "empty": ""}],
        "t": ["x"],
    }
    assert KEY in value


@seeded(60)
@given(st.lists(st.integers(0, len(KEY)), max_size=40))
def test_json_finds_a_value_cut_anywhere_between_lines(cuts):
    edges = [0, *sorted(cuts), len(KEY)]
    chunks = ["key: ", *(KEY[a:b] for a, b in pairwise(edges)), " done"]
    lines = [{"type": "text", "ts": f"t{n}", "text": chunk} for n, chunk in enumerate(chunks)]
    expected = [
        {**line, "text": REDACTED} if line["text"] and line["text"] in KEY else line
        for line in lines
    ]
    assert hiding(KEY).json(lines) == expected


def test_json_masks_only_each_chunks_share():
    chunks = [f"é {KEY[:3]}", f"{KEY[3:]} and {KEY} ü"]
    assert hiding(KEY).json(chunks) == ["é [REDACTED]", "[REDACTED] and [REDACTED] ü"]


def test_json_nested_past_the_limit_is_masked():
    value = "deep"
    for _ in range(5000):
        value = [value]
    depth = MAX_NESTING + 1
    assert json.dumps(hiding(KEY).json(value)) == "[" * depth + '"[REDACTED]"' + "]" * depth
