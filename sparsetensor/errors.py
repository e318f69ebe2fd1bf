"""The exception and the warning that belong to this library."""


class MaskError(ValueError):
    """A mask does not fit the model or tensor it was given for, or differs between ranks."""


class SparsityWarning(UserWarning):
    """Something worked, but probably not as it was meant to.

    A write dropped nonzeros, a resumed run would regrow pruned weights, a mask would empty a layer or saves
    nothing, no batch reaches a layer, a run ends before its pruning does, or a mask changes under a CUDA
    graph.
    """
