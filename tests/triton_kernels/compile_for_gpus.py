"""Compiles every kernel for a GPU that need not be there, and prints what came out as JSON.

It runs in a process of its own, since kernels defined under TRITON_INTERPRET=1 cannot be compiled.
"""

import json
import re
import subprocess
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sparsetensor.backends.interface import CHUNK
from sparsetensor.backends.positions import BLOCK
from sparsetensor.triton_kernels import bitmask, bucket, gather, nonzeros, scatter, threshold_select

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def _variants(value, index):
    value, index = f"*{value}", f"*{index}"
    scatter_types = [value, index, index, value, "i64", "i64", "i64", "i64"]
    yield "scatter", scatter._scatter_kernel, scatter_types, [BLOCK, scatter.TILE], ["start", "length"]
    yield "gather", gather._gather_kernel, [value, index, value, "i64"], [gather.TILE], []
    for name, packing in (("pack", True), ("unpack", False)):
        yield name, bucket._bucket_kernel, [value, value, "*i64"], [packing, CHUNK, BLOCK], []
    # Under autocast, the dense side is bfloat16.
    for dense in [value, "*bf16"] if value == "*fp32" else [value]:
        types = [value, index, index, dense, "i64", "i64", "i64", "i64"]
        yield "bitmask scatter", bitmask._scatter_kernel, types, [True, BLOCK], ["start", "length"]
        types = [dense, index, index, value, "i64", "i64"]
        yield "bitmask gather", bitmask._gather_kernel, types, [True, BLOCK], ["length"]
    if index == "*i32" and value != "*bf16":
        word = value.replace("fp", "i")
        yield "mark", nonzeros._mark_kernel, [word, "*u8", "i64", "i64"], [BLOCK], ["length"]
        yield "count", nonzeros._count_kernel, ["*u8", "*i64", "i64"], [BLOCK], []
        types = [word, "*u8", "*i64", word, "i64", "i64"]
        yield "compress", bitmask._gather_kernel, types, [False, BLOCK], ["length"]
        yield "expand", bitmask._scatter_kernel, [*types, "i64", "i64"], [False, BLOCK], ["start", "length"]
    if value != "*u8" and index == "*i32":
        wide = value if value == "*fp64" else "*fp32"
        yield (
            "threshold_select",
            threshold_select._select_kernel,
            [value, *[wide] * 3, "*i64", "*i64", *["i64"] * 3],
            [threshold_select.TILE],
            [],
        )


def _compile(kernel, types, constants, aligned, target):
    """As a launch would: pointers, and the `aligned` integers, are known multiples of 16."""
    names = kernel.arg_names
    signature = dict(zip(names, [*types, *["constexpr"] * len(constants)], strict=True))
    known = [i for i, name in enumerate(names) if signature[name].startswith("*") or name in aligned]
    attributes = {(i,): [["tt.divisibility", 16]] for i in known}
    source = ASTSource(kernel, signature, dict(zip(names[len(types) :], constants)), attributes)
    return triton.compile(source, target=target).asm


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
        for name, *variant in _variants(value, index):
            asm = _compile(*variant, TARGETS[target])
            text = asm.get("ptx") or asm["amdgcn"]
            rows.append(
                {
                    "kernel": name,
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
