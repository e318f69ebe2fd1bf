"""The CPU's instruction sets, as Numba reports them. Kernels are compiled and cached for these features.

The vector paths differ in how they expand packed values into a register by a bitmask:

    path        16-bit values                                 32-bit values
    VBMI2       one expanding load for 32 entries             one expanding load for 16 entries
    AVX512      widens 16 entries, and then expands them      one expanding load for 16 entries
    AVX2        a byte shuffle for 8, from a table of 256     a byte shuffle for 8, from a table
    NEON        `tbl` for 8 entries, from a table             `tbl` for 4 entries
    PORTABLE    a branch per entry; float16 products take     a branch per entry
                the dense route

Only the products use AVX-512's expanding loads. Scatter and gather use AVX2's shuffles and lane permutations
on those CPUs too.

Setting `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` makes a newer CPU use an older CPU's path, which is how the
x86 paths are tested. The tests compile the NEON path, but it has not run on an Arm CPU.
"""

from enum import Enum

import numba
from llvmlite import binding
from numba.core.codegen import get_host_cpu_features


class VectorPath(Enum):
    """The instruction set that expands packed values into a register. See the table above."""

    VBMI2 = "AVX-512 with VBMI2"
    AVX512 = "AVX-512"
    AVX2 = "AVX2"
    NEON = "NEON"
    PORTABLE = "portable"


_listed = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
_FEATURES = {name[1:] for name in _listed.split(",") if name.startswith("+")}


def _vector_path() -> VectorPath:
    if binding.get_process_triple().startswith(("aarch64", "arm64")):
        return VectorPath.NEON
    if not {"avx2", "fma", "f16c"} <= _FEATURES:
        return VectorPath.PORTABLE
    if not {"avx512f", "avx512bw", "avx512vl"} <= _FEATURES:
        return VectorPath.AVX2
    return VectorPath.VBMI2 if "avx512vbmi2" in _FEATURES else VectorPath.AVX512


PATH = _vector_path()
HAS_AVX512 = PATH in (VectorPath.VBMI2, VectorPath.AVX512)
HAS_AVX2 = HAS_AVX512 or PATH is VectorPath.AVX2
# The register size that kernels assume. On NEON and on x86 without AVX, LLVM uses two 16-byte registers.
REGISTER_BYTES = 64 if HAS_AVX512 else 32

CONVERTS_FLOAT16 = PATH is not VectorPath.PORTABLE
MULTIPLIES_BFLOAT16 = not _FEATURES.isdisjoint({"avx512bf16", "bf16"})
MULTIPLIES_FLOAT16 = not _FEATURES.isdisjoint({"avx512fp16", "amx-fp16"})
HAS_AMX = "amx-bf16" in _FEATURES
HAS_AMX_FLOAT16 = "amx-fp16" in _FEATURES
HAS_BFLOAT16_DOT = HAS_AVX512 and "avx512bf16" in _FEATURES
IS_AMD = "sse4a" in _FEATURES
