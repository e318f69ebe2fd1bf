"""The exception and the warning that belong to this library."""


class MaskError(ValueError):
    """A mask does not fit the model or tensor it was given for, or differs between ranks."""


class SparsityWarning(UserWarning):
    """Something worked, but probably not as meant: a write lost values, or a layer was pruned away."""
