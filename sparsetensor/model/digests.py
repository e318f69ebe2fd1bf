"""The checksum of a mask, which is stored beside a parameter's kept values in an FSDP2 model's state dict.

Under FSDP2 a packed parameter holds only its kept values (see `bare_values.py`), which mean nothing without
their mask. The checksum stays with the values, even when the state dict is gathered. It prevents them from
being exported as ordinary weights, or loaded under another mask.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from ..compat.torch_private import no_torch_function
from ..errors import MaskError
from ..tensor.tables import Args, Kwargs

_ALIASES_AND_MOVES = {
    torch.Tensor.to,
    torch.Tensor.cpu,
    torch.Tensor.detach,
    torch.Tensor.narrow,
    torch.narrow,
}


def other_mask_error(key: str) -> MaskError:
    """Return the error for a checkpoint whose entry `key` has values that belong to another mask."""
    return MaskError(
        f"the checkpoint holds {key!r} under another mask than the model's. Keep the masks with "
        "sparsetensor.save, and restore them with sparsetensor.load first"
    )


def _refuse_export() -> NoReturn:
    raise RuntimeError(
        "the state dict of a model after fully_shard holds only the kept values of its packed weights, "
        "so this file could not be loaded. Call sparsetensor.save(model, path) on every rank. For dense "
        "weights, load that file into an unsharded model with sparsetensor.load, and save that model"
    )


class Digest(torch.Tensor):
    """A state dict's copy of a checksum. It is pickled as a plain tensor.

    Before writing, safetensors (and so `save_pretrained`) looks for tied weights by the address of each
    storage. A Digest's storage raises an error when asked for its address, which stops the export.
    """

    _key: str

    @staticmethod
    def entry(checksum: torch.Tensor, key: str) -> "Digest":
        """Return the state dict entry for the values under `key`. It takes ownership of `checksum`."""
        digest = checksum.as_subclass(Digest)
        digest._key = key
        checksum.untyped_storage().data_ptr = _refuse_export  # type: ignore[method-assign]
        return digest

    def _plain(self) -> torch.Tensor:
        with no_torch_function():
            return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> "Digest":
        return Digest.entry(self._plain(), self._key)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        """Remain a Digest when moved, and raise if an in-place load copies in a different checksum."""
        digest = args[0] if args and isinstance(args[0], Digest) else None
        with no_torch_function():
            if digest is not None and func is torch.Tensor.copy_ and digest.tolist() != args[1].tolist():
                raise other_mask_error(digest._key)
            result = func(*args, **(kwargs or {}))
            if digest is not None and func in _ALIASES_AND_MOVES and result is not digest:
                return Digest.entry(result, digest._key)
            return result
