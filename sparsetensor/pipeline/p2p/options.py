"""The options of a channel, which it passes to its transport and its encoders."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ChannelOptions:
    """The validated arguments of `Channel`. Its docstring describes each of them."""

    timeout: float
    pack_zeros: bool
    cuda_aware: bool

    def __post_init__(self) -> None:
        timeout = self.timeout
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
