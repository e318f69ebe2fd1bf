"""Validation of the tensors and masks that users pass in."""

import torch

from ..errors import MaskError

# The dtypes that packed values can have.
DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def check_packable(tensor: torch.Tensor, what: str, if_wrong_dtype: str = "") -> None:
    """Raise MaskError unless the tensor is dense, holds real data, and has a dtype that can be packed.

    The message calls the tensor `what`. `if_wrong_dtype` is appended to the message about the dtype.
    """
    if tensor.dtype not in DTYPES:
        raise MaskError(
            f"{what} is {tensor.dtype}: only float64, float32, float16 and bfloat16 can be packed"
            + if_wrong_dtype
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        raise MaskError(f"{what} is not an ordinary dense tensor: convert it to one first")
    if tensor.is_meta:
        raise MaskError(
            f"{what} is on the meta device, so it has no values to pack: load it first, or "
            "initialize it with sparsetensor.distributed.materialize"
        )


def check_mask_shape(has: torch.Size, needs: torch.Size, what: str) -> None:
    """Raise MaskError unless the mask's shape, `has`, equals `needs`. `what` names the masked tensor."""
    if has != needs:
        hint = ": transpose it" if len(has) == 2 and has[::-1] == needs else ""
        raise MaskError(f"the mask for {what} has shape {tuple(has)}, not {tuple(needs)}{hint}")


def as_mask(mask: object, shape: torch.Size, what: str) -> torch.Tensor:
    """Convert a tensor, array or nested list to a bool mask, without broadcasting or rounding it."""
    if not isinstance(mask, torch.Tensor):
        try:
            mask = torch.tensor(mask.copy() if hasattr(mask, "copy") else mask, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise MaskError(
                f"the mask for {what} is a {type(mask).__name__}, not a tensor or array"
            ) from None
    if mask.is_meta:
        raise MaskError(f"the mask for {what} is on the meta device, so it has no values")
    check_mask_shape(mask.shape, shape, what)
    mask = mask.detach().to_dense()
    if mask.dtype == torch.bool:
        return mask
    kept = mask == 1
    stray = ~kept & (mask != 0)
    if stray.any():
        raise MaskError(
            f"the mask for {what} holds {mask[stray][0].item()}, but only 0 (prune) and 1 (keep) are "
            "allowed. Compare scores with a threshold first, or load pruned weights and call sparsify(model)"
        )
    return kept
