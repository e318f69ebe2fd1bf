"""What this CPU can do, as Numba sees it: its kernels are compiled for these features, and cached by them.

`NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` therefore make a newer CPU take an older one's paths.
"""

from enum import Enum

import numba
from llvmlite import binding
from numba.core.codegen import get_host_cpu_features


class VectorPath(Enum):
    """The instructions that spread packed values over a register by a bitmask."""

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
# On NEON and older x86, LLVM makes one such register out of two.
REGISTER_BYTES = 64 if HAS_AVX512 else 32

CONVERTS_FLOAT16 = PATH is not VectorPath.PORTABLE
MULTIPLIES_BFLOAT16 = not _FEATURES.isdisjoint({"avx512bf16", "bf16"})
MULTIPLIES_FLOAT16 = not _FEATURES.isdisjoint({"avx512fp16", "amx-fp16"})
HAS_AMX = "amx-bf16" in _FEATURES
HAS_AMX_FLOAT16 = "amx-fp16" in _FEATURES
HAS_BFLOAT16_DOT = HAS_AVX512 and "avx512bf16" in _FEATURES
IS_AMD = "sse4a" in _FEATURES
