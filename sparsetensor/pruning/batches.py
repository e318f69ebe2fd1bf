"""Handling the user's calibration batches: calling a model with a batch, slicing it, and removing padding."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import nn

from ..base import text
from ..compat.callers import users_line
from ..compat.torch_private import leaves_of, map_instances
from ..errors import SparsityWarning

Batch = TypeVar("Batch")

# The label that Hugging Face's collators give to padding.
_IGNORED_LABEL = -100
# An iterable without a length may never end, so it is refused once it has yielded this much.
_MOST_STREAMED_BATCHES, _MOST_STREAMED_BYTES = 4096, 2 * 10**9
_FEW_ARE_ENOUGH = "A few batches are enough: pass itertools.islice(batches, 32), or a list if you want more"


def map_tensors(convert: Callable[[torch.Tensor], object], tree: Any) -> Any:
    """Return a copy of the nested containers in `tree`, with `convert` applied to each tensor.

    Unlike PyTorch's pytrees, this also enters mappings such as a tokenizer's `BatchEncoding`. A Hugging Face
    key-value cache is deep-copied, since each forward pass appends to the cache that it is given.
    """

    def converted(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor):
            return convert(leaf)
        if hasattr(leaf, "get_seq_length"):
            return copy.deepcopy(leaf)
        if not isinstance(leaf, Mapping):
            return leaf
        mapping = copy.copy(leaf) if isinstance(leaf, MutableMapping) else {}
        mapping.update({key: map_tensors(convert, value) for key, value in leaf.items()})
        return mapping

    return map_instances(object, converted, tree)


def tensors_in(tree: object) -> list[torch.Tensor]:
    """Return the tensors that `map_tensors` would convert."""
    found: list[torch.Tensor] = []
    for leaf in leaves_of(tree):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif isinstance(leaf, Mapping):
            found += tensors_in(list(leaf.values()))
    return found


def length_of(batches: Iterable[object]) -> int | None:
    with suppress(TypeError):  # A DataLoader has `__len__` even if its data set has none.
        return len(batches)  # type: ignore[arg-type]
    return None


def each_batch(batches: Iterable[Batch], if_endless: str = _FEW_ARE_ENOUGH) -> Iterator[Batch]:
    """Yield the batches. Raise if `batches` is a single batch, is empty, or is too long a stream."""
    if isinstance(batches, torch.Tensor | Mapping | str) or not isinstance(batches, Iterable):
        advice = (
            "wrap it in a DataLoader" if isinstance(batches, torch.utils.data.Dataset) else "pass [batch]"
        )
        raise TypeError(
            f"batches must be a list or a loader of batches, not a {type(batches).__name__}: {advice}"
        )
    count, nbytes, length = 0, 0, length_of(batches)
    for count, batch in enumerate(batches, start=1):
        nbytes += sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(batch))
        if length is None and (count > _MOST_STREAMED_BATCHES or nbytes > _MOST_STREAMED_BYTES):
            raise ValueError(
                f"batches has no length, and goes on past {_MOST_STREAMED_BATCHES:,} batches or "
                f"{text.size(_MOST_STREAMED_BYTES)}. {if_endless}"
            )
        yield batch
    if not count:
        raise ValueError("batches is empty, or an iterator that has been used up")


def call_model(model: nn.Module, batch: object) -> object:
    """Call the model with a dict as keywords, a tuple or list as arguments, or anything else as it is."""
    if isinstance(batch, Mapping):
        return model(**batch)
    if not isinstance(batch, tuple | list):
        return model(batch)
    _names_of_parts(model, batch)
    return model(*batch)


def as_keywords(model: nn.Module, batch: object) -> object:
    """Return the batch as a dict of keyword arguments if `forward` names all its parts, or else unchanged."""
    if isinstance(batch, Mapping):
        return dict(batch)
    parts = batch if isinstance(batch, tuple | list) else [batch]
    names = _names_of_parts(model, parts)
    named = dict(zip(names, parts))
    mask = named.get("attention_mask")
    if isinstance(mask, torch.Tensor) and not _could_be_a_mask(mask):
        raise TypeError(
            f"part {names.index('attention_mask') + 1} of a batch would be the model's attention_mask, "
            "but it does not look like a mask. If it is the labels, pass `(x for x, _ in loader)`, or use "
            "dicts"
        )
    return named if len(names) == len(parts) else batch


def _could_be_a_mask(part: torch.Tensor) -> bool:
    return part.dim() >= 2 and (part.is_floating_point() or bool(((part == 0) | (part == 1)).all()))


def _names_of_parts(model: nn.Module, parts: tuple[object, ...] | list[object]) -> list[str]:
    """Return the parameter names in the model's `forward` for these positional arguments, where known."""
    try:
        signature = inspect.signature(model.forward)
        bound = signature.bind(*parts).arguments
    except TypeError:
        raise TypeError(
            f"a batch has {len(parts)} parts, which the model's forward does not take. If one is the labels, "
            "pass `(x for x, _ in loader)` to wanda or prune, or a loss_fn(model, batch) to snip. For "
            "distill, give the loader a collate_fn that drops the labels"
        ) from None
    except ValueError:  # Its forward has no signature.
        return []
    return [
        name for name in bound if signature.parameters[name].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
    ]


def example_count(batch: object) -> int | None:
    """Return the length that all the batch's tensors share along dimension 0, or None if they share none."""
    lengths = {len(tensor) for tensor in tensors_in(batch) if tensor.dim()}
    return lengths.pop() if len(lengths) == 1 else None


def examples(batch: object, rows: slice | torch.Tensor) -> Any:
    """Return a batch of these examples alone."""
    return map_tensors(lambda tensor: tensor[rows] if tensor.dim() else tensor, batch)


def without_padding(model: nn.Module, batch: object) -> Iterator[object]:
    """Split a padded batch into batches of examples of equal length, with their padding removed.

    Padding thus reaches no layer, however the model flattens or routes its tokens. Padding is marked by an
    `attention_mask` or, for a decoder, by a `decoder_attention_mask` or ignored labels.
    """
    named = as_keywords(model, batch)
    masks = padding_masks(model, named) if isinstance(named, dict) else {}
    if all(mask.all() for mask in masks.values()):
        yield dict(batch) if isinstance(batch, Mapping) else batch
        return
    if example_count(named) is None:
        warnings.warn(
            "a batch is padded, but its tensors differ in their first dimension, so it cannot be cut into "
            "examples, and the padding counts. Give batches of one example, without padding",
            SparsityWarning,
            stacklevel=users_line().stack_level,
        )
        yield named
        return
    _, shapes = torch.cat(list(dict.fromkeys(masks.values())), 1).unique(dim=0, return_inverse=True)
    for shape in dict.fromkeys(shapes.tolist()):
        rows = (shapes == shape).nonzero().flatten().cpu()
        group = examples(named, rows)
        if all(mask[rows[0]].any() for mask in masks.values()):
            yield group | {name: group[name][:, mask[rows[0]]] for name, mask in masks.items()}


def check_has_tensors(batch: Batch) -> Batch:
    if not tensors_in(batch):
        raise TypeError(
            f"a batch must hold tensors, and this {type(batch).__name__} has none. Tokenize text first, "
            'with return_tensors="pt"'
        )
    return batch


def has_decoder(model: nn.Module) -> bool:
    """Return whether this is one of Hugging Face's encoder-decoder models."""
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def padding_masks(model: nn.Module, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Return a mask of the real tokens for each tensor of the batch that has a padded sequence dimension."""
    tensors = {
        name: part for name, part in batch.items() if isinstance(part, torch.Tensor) and part.dim() >= 2
    }
    of_decoder = {
        name for name in tensors if name.startswith("decoder_") or (has_decoder(model) and name == "labels")
    }
    decoder_mask = tensors.get("decoder_attention_mask")
    if decoder_mask is None and "labels" in of_decoder:
        # Only labels at the end are padding. Earlier ones hide a prompt from the loss.
        decoder_mask = (tensors["labels"] != _IGNORED_LABEL).flip(1).cumsum(1).flip(1)
    masks = {}
    for mask, names in (
        (tensors.get("attention_mask"), tensors.keys() - of_decoder),
        (decoder_mask, of_decoder),
    ):
        if mask is not None and mask.dim() == 2:
            along = [name for name in tensors if name in names and tensors[name].shape[:2] == mask.shape]
            # A mask that fits no input, as Whisper's, marks padding that the model needs.
            if any(not name.endswith("attention_mask") for name in along):
                masks.update(dict.fromkeys(along, mask != 0))
    return masks
