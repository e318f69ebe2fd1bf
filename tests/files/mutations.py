"""Changes to a valid file: blind ones, and ones that repair its lengths and checksums to get further."""

import io
import itertools
import json
import pickle
import pickletools
import zipfile
import zlib

from sparsetensor.files.container import DTYPES

_NUMBERS = [*range(-2, 9), 15, 50, 100, 255, 2**12, 2**20, 2**31 - 1, 2**31, 2**40, 2**62, 2**63, 10**30]
_WORDS = ["", ".", "..", "a\ud800", "a\0", "\x1b[2J", "__metadata__", "x" * 300, "embed.weight", "model"]
_SUFFIXES = ["_orig", "_mask", ":indices", ":bitmask"]
_OTHERS = [None, True, 1.5, float("nan"), [], [[]], [0, 2**62], [1] * 70]
_GLOBALS = [
    *(f"torch {kind}Storage" for kind in ("Half", "BFloat16", "Double", "ComplexFloat", "Bool", "QInt8")),
    *(f"torch._utils _rebuild_{kind}" for kind in ("tensor", "tensor_v3", "parameter", "sparse_tensor")),
    *("torch float8_e5m2", "torch Size", "collections OrderedDict"),
]


def damage(data, random):
    """Change a few bytes, as a bad disk or a cut download does."""
    start = random.randrange(len(data) or 1)
    other = random.randrange(len(data) or 1)
    length, new = random.choice(
        [
            (1, bytes(byte ^ 1 << random.randrange(8) for byte in data[start : start + 1])),
            (1, random.randbytes(1)),
            (4, (random.choice(_NUMBERS) % 2**32).to_bytes(4, "little")),
            (8, (random.choice(_NUMBERS) % 2**64).to_bytes(8, "little")),
            (8, data[other : other + 8]),
            (random.randrange(9), random.randbytes(random.randrange(9))),
            (len(data), b""),
        ]
    )
    return data[:start] + new + data[start + length :]


def rewrite(name, data, random, instructions=1):
    """Change one field of a valid file, or some instructions of its pickle. Repair lengths and checksums."""
    if name.endswith(".json"):
        return json.dumps(_change_json(json.loads(data), random)).encode()
    if name.endswith(".safetensors"):
        return _rewrite_safetensors(data, random)
    return (_rewrite_zip if data.startswith(b"PK") else _change_pickle)(data, random, instructions)


def _like(value, random):
    """Return another value, usually of the same type."""
    if isinstance(value, int) and random.random() < 0.8:
        return random.choice([value - 1, value + 1, value * 2, *random.sample(_NUMBERS, 3)])
    if isinstance(value, str) and random.random() < 0.8:
        if value in DTYPES:
            return random.choice([*DTYPES, "F4", "F8_E8M0"])
        return random.choice([random.choice(_WORDS), value + random.choice(_SUFFIXES), value[:-1] + "1"])
    return random.choice([*_OTHERS, random.choice(_NUMBERS), random.choice(_WORDS)])


def _change_json(value, random):
    """Return a copy in which one value is replaced or dropped, one key is renamed, or a list is reversed."""
    if not (isinstance(value, dict | list) and value) or random.random() < 0.05:
        return _like(value, random)
    changed, roll = value.copy(), random.random()
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if roll < 0.05:
        del changed[key]
    elif roll < 0.15 and isinstance(value, dict):
        changed[str(_like(key, random))] = changed.pop(key)
    elif roll < 0.15:
        changed.reverse()
    else:
        changed[key] = _change_json(value[key], random)
    return changed


def _rewrite_safetensors(data, random):
    start = 8 + int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8:start]), data[start:]
    description = json.loads(header.get("__metadata__", {}).get("sparsetensor", "null"))
    part = random.choice(["header", "dtype", "body", *(["description", "body"] if description else [])])
    if part == "body":
        body = damage(body, random)[: len(body)].ljust(len(body), b"\0")
    elif part == "dtype":  # The same bytes, as elements of another type.
        record = header[random.choice(sorted(header.keys() - {"__metadata__"}))]
        record["dtype"], (begin, end) = random.choice(list(DTYPES)), record["data_offsets"]
        record["shape"] = [*random.choice([[], [1]]), (end - begin) // DTYPES[record["dtype"]].itemsize]
    if description:
        for name, record in description["tensors"].items():
            keys = [key for key in (name, f"{name}:bitmask", f"{name}:indices") if key in header]
            stored = b"".join(body[slice(*header[key]["data_offsets"])] for key in keys)
            record["crc32"] = f"{zlib.crc32(stored):08x}"
        description = _change_json(description, random) if part == "description" else description
        header["__metadata__"]["sparsetensor"] = json.dumps(description)
    encoded = json.dumps(_change_json(header, random) if part == "header" else header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + body


def _rewrite_zip(data, random, instructions):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    pickles = [name for name in members if name.endswith(".pkl")]
    name = random.choice(pickles if pickles and random.random() < 0.85 else list(members))
    if name in pickles and random.random() < 0.8:
        members[name] = _change_pickle(members[name], random, instructions)
    else:
        members[name] = damage(members[name], random)
    if random.random() < 0.03:
        del members[name]
    written = io.BytesIO()
    with zipfile.ZipFile(written, "w", random.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return written.getvalue()


def _change_pickle(data, random, instructions):
    """Change some instructions. A file of the legacy format is five pickles, and then raw bytes."""
    stream, pickles = io.BytesIO(data), range(5 if data.startswith(b"\x80\x02\x8a") else 1)
    parsed = [instruction for _ in pickles for instruction in pickletools.genops(stream)]
    bounds = itertools.pairwise([*(position for _, _, position in parsed), stream.tell()])
    # Frames are optional, and their lengths would no longer be right.
    code = [b"" if op.name == "FRAME" else data[a:b] for (op, _, _), (a, b) in zip(parsed, bounds)]
    kinds = [op.stack_after for op, _, _ in parsed]
    literals = [i for i, (op, argument, _) in enumerate(parsed) if op.stack_after and argument is not None]
    for _ in range(instructions):
        index = random.choice(literals if random.random() < 0.8 else range(len(code)))
        opcode, argument, _ = parsed[index]
        roll = random.random()
        if roll < 0.1:
            code[index] = random.choice([b"", code[index] * 2, random.choice(code)])
        elif roll < 0.4 or "GET" in opcode.name:
            code[index] = random.choice([other for other, kind in zip(code, kinds) if kind == kinds[index]])
        elif opcode.name == "GLOBAL":
            code[index] = b"c" + random.choice(_GLOBALS).replace(" ", "\n").encode() + b"\n"
        elif isinstance(argument, bytes) and argument:
            header = code[index][: -len(argument)]
            code[index] = header + damage(argument, random)[: len(argument)].ljust(len(argument), b"\0")
        else:
            code[index] = pickletools.optimize(pickle.dumps(_like(argument, random), 2))[2:-1]
    return b"".join(code) + stream.read()
