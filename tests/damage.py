"""A Hypothesis strategy for what can happen to a file: functions from its bytes to other bytes."""

import re

from hypothesis import strategies as s

_places = s.floats(0, 1, exclude_max=True) | s.integers(0, 2**20).map(lambda n: n * 0.6180339887 % 1)


def _splice(place, length, new):
    def damage(data):
        start = int(place * len(data))
        return data[:start] + new + data[start + length :]

    return damage


def _flip(place, bit):
    return lambda data: _splice(place, 1, bytes([data[int(place * len(data))] ^ 1 << bit]))(data)


def _renumber(place, number):
    """Change one number in a safetensors header, and keep the header's length right."""

    def damage(data):
        length = int.from_bytes(data[:8], "little")
        header, found = data[8 : 8 + length], list(re.finditer(rb"(?<=[\[,:])\d+", data[8 : 8 + length]))
        if not found:
            return data[:-1]
        old = found[int(place * len(found))]
        header = header[: old.start()] + str(number).encode() + header[old.end() :]
        return len(header).to_bytes(8, "little") + header + data[8 + length :]

    return damage


_numbers = s.integers(-2, 70) | s.sampled_from(
    [2**31 - 1, 2**31, 2**33, 2**40, 2**62, 2**63, 2**64, 10**30, 1.5]
)
damages = s.one_of(
    s.builds(_splice, _places, s.just(2**40), s.just(b"")),
    s.builds(_splice, _places, s.integers(0, 16), s.binary(max_size=16)),
    s.builds(
        _splice, _places, s.just(8), s.sampled_from([b"\xff" * 8, b"\0" * 8, b"\xff" * 3 + b"\x7f" * 5])
    ),
    s.builds(_flip, _places, s.integers(0, 7)),
    s.builds(_renumber, _places, _numbers),
)
