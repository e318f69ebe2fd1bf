"""Temporarily running `torch.compile`d code in eager mode, which RigL needs to see dense gradients."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ..compat.torch_private import is_compiler_loaded

_stance = ExitStack()
_open_contexts = 0


@contextmanager
def uncompiled_code() -> Iterator[None]:
    """Run all compiled code in the process eagerly, until every open `uncompiled_code` context has exited.

    The compiler's stance is global, and two pruners may exit their contexts in any order. So the open
    contexts are counted, and only the first entry and the last exit change the stance.
    """
    global _open_contexts
    if _open_contexts == 0 and is_compiler_loaded():
        _stance.enter_context(torch.compiler.set_stance("force_eager"))
    _open_contexts += 1
    try:
        yield
    finally:
        _open_contexts -= 1
        if _open_contexts == 0:
            _stance.close()
