"""Who is calling. Unlike a flag set by hooks, the stack is right after an exception and in every thread."""

import sys
from types import CodeType, FrameType


def called_from(module: str, within: int = sys.maxsize) -> bool:
    """Whether code of this module is among the nearest callers."""
    frame = sys._getframe(1).f_back if module in sys.modules else None
    while frame is not None and within > 0 and frame.f_globals.get("__name__") != module:
        frame, within = frame.f_back, within - 1
    return frame is not None and within > 0


def running(code: CodeType, within: int = sys.maxsize) -> FrameType | None:
    """This code's frame, if it is among the nearest callers."""
    frame = sys._getframe(1).f_back
    while frame is not None and within > 0:
        if frame.f_code is code:
            return frame
        frame, within = frame.f_back, within - 1
    return None


def users_frame() -> tuple[int, tuple[str, int]]:
    """The stack level, file and line of the nearest caller outside this library and PyTorch."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in ("sparsetensor", "torch"):
        level, frame = level + 1, frame.f_back
    return level, (frame.f_code.co_filename, frame.f_lineno)
