"""The CPU kernels as they are built for other CPUs than this one. Numba reads its target once a process.

`make check NAME=vector-paths` runs all the kernels' tests on each x86 path that this CPU can take.
The suite runs `check_kernels` on each.
"""

import itertools
import os
import platform
import subprocess
import sys
from typing import NamedTuple

import torch
from llvmlite import binding

_AVX2 = ["avx", "avx2", "bmi", "bmi2", "f16c", "fma", "popcnt"]
_AVX512 = [*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"]


class Cpu(NamedTuple):
    """A kind of CPU: the features that set it apart, and the `VectorPath` that it must take."""

    features: list[str]
    path: str


CPUS = {
    "x86-64": Cpu([], "PORTABLE"),
    "haswell": Cpu(_AVX2, "AVX2"),
    "skylake-avx512": Cpu(_AVX512, "AVX512"),
    "icelake-server": Cpu([*_AVX512, "avx512vbmi", "avx512vbmi2"], "VBMI2"),
}


def can_run(cpu):
    host = binding.get_host_cpu_features()
    return platform.machine() in ("x86_64", "AMD64") and all(host.get(name) for name in CPUS[cpu].features)


def environment(cpu):
    return {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ",".join(f"+{name}" for name in CPUS[cpu].features)}


def check_kernels():
    """Run each branch that depends on the path, with few specialisations: each takes seconds to compile.

    It runs on an odd number of threads, whose shares are uneven.
    """
    from sparsetensor.backends import cpu
    from sparsetensor.backends.cpu.floats import STORED_AS
    from tests.backends import test_kernels, test_products

    torch.manual_seed(0)
    torch.set_num_threads(7)
    for dtype, numel in itertools.product((torch.bfloat16, torch.float32), (77, 300_001)):
        kept = torch.rand(numel) < 0.4
        test_kernels.check_scatter_and_gather(cpu, kept, "bitmask", "cpu", dtype, 3, numel - 2)
    for dtype, transposed in [(torch.bfloat16, False), (torch.float16, True), (torch.float32, False)]:
        for shape in [(5, 70), (700, 768)] if dtype in STORED_AS else []:
            matrix = test_products.random_matrix(*shape, 0.5, (dtype, dtype), 64)
            test_products.check_few_tokens(matrix, transposed=transposed, tokens=1)
    matrix = test_products.random_matrix(300, 333, 0.2, (torch.bfloat16, torch.bfloat16), 37)
    for transposed in (False, True):
        test_products.check_multiply(*matrix, transposed=transposed, batch=70)


def neon_assembly():
    """The kernels of the NEON path, compiled for 64-bit Arm. Call it in a new process, with a cache to spare.

    Numba builds only for the host. So it is handed Arm's instructions as calls of unknown functions, which
    get their names back before LLVM compiles the same code for Arm.
    """
    import ctypes
    from unittest import mock

    import numba
    import numpy as np

    numba.njit(lambda: 0)()  # Numba settles on the true triple.
    triple = "aarch64-unknown-linux-gnu"
    with mock.patch.object(binding, "get_process_triple", lambda: triple):
        from sparsetensor.backends.cpu import few_token_kernels, instructions, tiled_kernels
    gather, scatter = (sys.modules[f"sparsetensor.backends.cpu.{name}"] for name in ("gather", "scatter"))

    call_intrinsic = instructions.call_intrinsic

    def disguised(builder, name, *args):
        if name.startswith("llvm.aarch64."):
            name = name.replace("llvm.aarch64.", "disguised.")
            binding.add_symbol(name, ctypes.cast(ctypes.CDLL(None).abort, ctypes.c_void_p).value)
        return call_intrinsic(builder, name, *args)

    instructions.call_intrinsic = disguised
    kernels = {
        "one token, bfloat16": few_token_kernels.along_rows(np.uint16, np.uint16, 1),
        "four tokens, float32": few_token_kernels.along_rows(np.float32, np.float32, 4),
        "one token, transposed, float16": few_token_kernels.across_rows(np.int16, np.int16, 1),
        "tiles": tiled_kernels.by_lists(np.uint16, np.uint16, 4),
        "scatter": scatter._scatter_kernel(np.uint16, np.float32),
        "gather": gather._gather_kernel(np.float32, np.float32),
    }
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(features="+neon", opt=2)
    assembly = {}
    for name, kernel in kernels.items():
        module = binding.parse_assembly(kernel.inspect_llvm().replace("@disguised.", "@llvm.aarch64."))
        module.triple, module.data_layout = triple, str(machine.target_data)
        assembly[name] = machine.emit_assembly(module)
    return assembly


def main():
    tests = ["tests/backends/test_kernels.py", "tests/backends/test_products.py"]
    for cpu in filter(can_run, CPUS):
        print(f"As {cpu}:", flush=True)
        command = [sys.executable, "-m", "pytest", "-q", "-k", "not triton and not torch]", *tests]
        if status := subprocess.run(command, env=os.environ | environment(cpu)).returncode:
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
