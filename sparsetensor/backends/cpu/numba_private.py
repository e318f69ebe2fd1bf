"""The one use of Numba's internals: a shorter way through its compiler, which halves a first run's wait.

Numba would optimise each helper and make machine code for it, and then do both again inside every caller.
Here a helper is only translated to LLVM's language, and a kernel is optimised once, with its helpers inlined.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding
from numba.core import typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, CompileResult, Flags, compile_extra
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target

from .numba_types import NumbaType

# Numba's other passes serve arrays, closures and exceptions, which kernels do not use.
_PASSES = [
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    typed_passes.NopythonTypeInference,
    typed_passes.AnnotateTypes,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
]


class _HelperCode(JITCodeLibrary):
    """LLVM code that stays as it was translated, until a kernel links it in."""

    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        module.data_layout = str(self.codegen.target_data)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelCode(_HelperCode):
    """A kernel's LLVM code. Its loops are vectorised by hand, so LLVM's unrolling would only add length."""

    _finalize_final_module = JITCodeLibrary._finalize_final_module

    def _optimize_final_module(self) -> None:
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.loop_interleaving = options.loop_vectorization = False
        passes = binding.create_pass_builder(self.codegen._tm, options)
        passes.getModulePassManager().run(self._final_module, passes)


class QuickCompiler(CompilerBase):
    """A `pipeline_class` for `numba.cfunc`."""

    def define_pipelines(self) -> Any:
        if self.state.library is None:
            self.state.library = _KernelCode(self.state.targetctx.codegen(), "kernel")
            self.state.library.enable_object_caching()
        manager = PassManager("quick")
        for one in _PASSES:
            manager.add_pass(one)
        manager.finalize()
        return [manager]


def translate(function: Callable[..., object], arguments: tuple[NumbaType, ...]) -> CompileResult:
    """Translate a helper for arguments of these types, as a function that its callers inline."""
    flags, typing, target = Flags(), cpu_target.typing_context, cpu_target.target_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model = "numpy"
    code = _HelperCode(target.codegen(), function.__name__)
    return compile_extra(typing, target, function, arguments, None, flags, {}, code, QuickCompiler)
