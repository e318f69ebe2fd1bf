"""Compiles every kernel for a GPU that need not be there, and prints what came out as JSON.

It runs in a process of its own, since kernels defined under TRITON_INTERPRET=1 cannot be compiled.
"""

import json
import re
import subprocess
import tempfile
from typing import NamedTuple

import triton
from triton.compiler import ASTSource

from benchmarks.idle_driver import TARGETS, idle_gpu
from sparsetensor.backends.positions import BLOCK
from sparsetensor.triton_kernels import bitmask, gather, nonzeros, scatter, threshold_select
from sparsetensor.triton_kernels.launch import compiler_options


class Variant(NamedTuple):
    """One specialisation of a kernel. Its arguments are int64, unless they are pointers or constants."""

    name: str
    kernel: triton.JITFunction
    # The type of the elements that each pointer points to, by the pointer's name without `_ptr`.
    pointers: dict[str, str]
    constants: dict[str, int]
    # The integers that a launch would know to be multiples of 16, as it does the pointers.
    aligned: tuple[str, ...] = ()


def _by_bitmask(names, *, dense, value, words, starts, background):
    """Yield the scatter and the gather by a bitmask, under these two names."""
    scatter_name, gather_name = names
    mask, constants = (
        {"bitmask": words, "block_starts": starts},
        {"HAS_BACKGROUND": background, "BLOCK": BLOCK},
    )
    pointers = mask | {"values": value, "out": dense}
    yield Variant(scatter_name, bitmask._scatter_kernel, pointers, constants, ("start", "length"))
    yield Variant(
        gather_name, bitmask._gather_kernel, mask | {"dense": dense, "out": value}, constants, ("length",)
    )


def _variants(value, index):
    pointers = {"values": value, "indices": index, "block_starts": index, "out": value}
    constants = {"BLOCK": BLOCK, "TILE": scatter.TILE}
    yield Variant("scatter", scatter._scatter_kernel, pointers, constants, ("start", "length"))
    pointers = {"dense": value, "indices": index, "out": value}
    yield Variant("gather", gather._gather_kernel, pointers, {"TILE": gather.TILE})
    # Under autocast, the dense side is bfloat16.
    for dense in [value, "bf16"] if value == "fp32" else [value]:
        names = "bitmask scatter", "bitmask gather"
        yield from _by_bitmask(names, dense=dense, value=value, words=index, starts=index, background=True)
    if index == "i32" and value != "bf16":
        word, constants = value.replace("fp", "i"), {"BLOCK": BLOCK}
        yield Variant("mark", nonzeros._mark_kernel, {"dense": word, "bitmask": "u8"}, constants, ("length",))
        yield Variant("count", nonzeros._count_kernel, {"bitmask": "u8", "counts": "i64"}, constants)
        names = "expand", "compress"
        yield from _by_bitmask(names, dense=word, value=word, words="u8", starts="i64", background=False)
    if value != "u8" and index == "i32":
        real = value if value == "fp64" else "fp32"
        shared, constants = {"residual": real, "marks": "i32"}, {"TILE": threshold_select.TILE}
        pointers = shared | {"gradient": value, "factors": real, "tile_counts": "i64"}
        yield Variant("threshold_select", threshold_select._update_kernel, pointers, constants)
        if value == real:
            pointers = shared | {"values": real} | dict.fromkeys(["sums", "indices", "counts"], "i64")
            yield Variant("threshold_select's copy", threshold_select._select_kernel, pointers, constants)


def _compile(variant, target):
    """Compile the variant as a launch would, and return its code at each stage."""
    names = variant.kernel.arg_names
    pointers = {f"{name}_ptr": f"*{element}" for name, element in variant.pointers.items()}
    signature = dict.fromkeys(names, "i64") | pointers | dict.fromkeys(variant.constants, "constexpr")
    assert list(signature) == names
    attributes = {(names.index(name),): [["tt.divisibility", 16]] for name in (*pointers, *variant.aligned)}
    has_defaults = variant.kernel.module in (nonzeros.__name__, threshold_select.__name__)
    options = {} if has_defaults else compiler_options(warps=4)
    return triton.compile(
        ASTSource(variant.kernel, signature, variant.constants, attributes),
        target=target,
        options=options,
    ).asm


def _spilled_bytes(asm):
    if "amdgcn" in asm:
        return int(re.search(r"\.private_segment_fixed_size:\s*(\d+)", asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    return sum(int(size) for size in re.findall(r"(?:STACK|LOCAL):(\d+)", usage))


def report(target):
    rows = []
    for value, index in [
        *((value, "i32") for value in ("fp16", "bf16", "fp32", "fp64", "u8")),
        ("bf16", "i64"),
    ]:
        for variant in _variants(value, index):
            with idle_gpu(target):
                asm = _compile(variant, TARGETS[target])
            text = asm.get("ptx") or asm["amdgcn"]
            rows.append(
                {
                    "kernel": variant.name,
                    "value": value,
                    "binary_bytes": len(asm.get("cubin") or asm["hsaco"]),
                    "wide_stores": bool(
                        re.search(r"st\.global\.(v4\.[bf]32|v2\.[bf]64)|_store_dwordx4", text)
                    ),
                    "counts_bits": bool(re.search(r"popc\.b32|v_bcnt_u32", text)),
                    "barrier": bool(re.search(r"bar\.sync|barrier\.sync|s_barrier", text)),
                    "spilled_bytes": _spilled_bytes(asm),
                }
            )
    print(json.dumps(rows))
