"""Running compiled code uncompiled, for as long as anyone needs it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ..compat.torch_private import is_compiler_loaded

_stance = ExitStack()
_open_blocks = 0


@contextmanager
def uncompiled_code() -> Iterator[None]:
    """Make all compiled code in the process run uncompiled, until the last such block has ended.

    The compiler's stance is global, and two pruners need not leave in the order in which they came. So the
    blocks are counted, and only the first and the last change it.
    """
    global _open_blocks
    if _open_blocks == 0 and is_compiler_loaded():
        _stance.enter_context(torch.compiler.set_stance("force_eager"))
    _open_blocks += 1
    try:
        yield
    finally:
        _open_blocks -= 1
        if _open_blocks == 0:
            _stance.close()
