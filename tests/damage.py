"""Seeded ways to damage a real sample. REEVAL_TEST_ROUNDS=20 makes twenty times as many tries."""

import os
import random

ODD_VALUES = [
    *(None, True, -5, 0, 10**30, 1.5, float("nan")),
    *("", "x", "\0\x1b[2J", "\ud800", "9" * 5000),
    *([], [1], [None], [[]], [{}], {}, {"a": 1}, {"type": []}),
]
ODD_BYTES = b' \r\n\0:/@[]{}",%.#?-019x\xff'


def rounds(count):
    """A source of chance for each try. A failure prints its seed, to repeat it by."""
    for seed in range(count * int(os.environ.get("REEVAL_TEST_ROUNDS", "1"))):
        print("seed", seed)
        yield random.Random(seed)


def places(value, path=()):
    """The path of each part of a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def replaced(value, path, new):
    """A copy with `new` at `path`. An ellipsis removes what is there."""
    key, *rest = path
    copy = value.copy()
    copy[key] = replaced(value[key], rest, new) if rest else new
    if copy[key] is ...:
        del copy[key]
    return copy


def damaged_json(value, chance, faults=3):
    for _ in range(chance.randint(1, faults)):
        if paths := list(places(value)):
            value = replaced(value, chance.choice(paths), chance.choice([*ODD_VALUES, ...]))
    return value


def damaged_bytes(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at, source = chance.randint(0, len(data)), chance.randint(0, len(data))
        data[at : at + chance.choice([0, 1, 1, 2, 40])] = chance.choice(
            [
                bytes(chance.choices(ODD_BYTES, k=chance.randrange(3))),
                chance.randbytes(1),
                data[source : source + chance.randrange(60)],
            ]
        )
    return bytes(data)


def in_pieces(data, chance):
    cuts = sorted(chance.choices(range(len(data) + 1), k=chance.randrange(6)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]
