"""The exception and the warning that belong to this library."""


class MaskError(ValueError):
    """A mask does not fit the model or tensor it was given for, or differs between ranks."""


class SparsityWarning(UserWarning):
    """An operation succeeded, but its result is probably not what was intended.

    It is issued, for example, when:

    - a write to a packed parameter drops nonzeros;
    - a resumed run would regrow pruned weights;
    - a mask would empty a layer, or saves no memory;
    - no calibration batch reaches a layer;
    - a run ends before its pruning schedule does;
    - a mask changes after a CUDA graph has captured it.
    """
