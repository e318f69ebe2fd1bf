"""Converting packed tensors between the form that a model holds and the form that its checkpoint stores.

For many model families, transformers renames, stacks, splits or transposes weights when it loads and saves
them. This module runs the same conversions twice, once on the masks and once on the dense values, and packs
the results. It converts one group of tensors at a time, so the whole model need not be dense at once. Running
a conversion on meta tensors gives the names and shapes of its results without reading any data.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ...files.container import Spec
from ...files.contents import Contents, Entry
from ...model import sharded
from ...tensor import SparseTensor, raw
from ...tensor.geometry import format_strides
from ...tensor.pattern import Pattern
from ...tensor.subclass import pack

Tensors = dict[str, torch.Tensor]
# A conversion may empty the dict that it is given, so that each input is freed as early as possible.
_Conversion = Callable[[Tensors], Tensors]


class LoadGroup(NamedTuple):
    """Stored tensors that are read and converted together, such as the experts of one fused weight.

    Attributes:
        sources: the entries of the stored tensors.
        read: returns the converted tensors by their names in the model. Tensors that are tied in the file are
            one object.
        read_meta: returns the same names and shapes as meta tensors, without reading any data.
    """

    sources: list[Entry]
    read: Callable[[], Tensors]
    read_meta: Callable[[], Tensors]


class LoadMap(NamedTuple):
    """The mapping from a checkpoint's tensors to a model's parameters and buffers.

    Attributes:
        names: maps each stored name to its key in `groups`. For a tensor that the model does not use, the
            value is a name that the model lacks.
        groups: each LoadGroup, under the first of its names in the model.
    """

    names: dict[str, str]
    groups: dict[str, LoadGroup]


def transforms_of(model: PreTrainedModel) -> list[WeightTransform] | None:
    """Return the conversions that the model was loaded with, or None if it was not loaded."""
    quantizer = getattr(model, "hf_quantizer", None)
    return getattr(quantizer, "transforms", getattr(model, "_weight_conversions", None))


def map_to_model(
    model: PreTrainedModel, contents: Contents, transforms: Sequence[WeightTransform]
) -> LoadMap:
    """Map a checkpoint's tensors to the model as `from_pretrained` would, without reading any of them."""
    state = model.state_dict(keep_vars=True)
    prefix = model.base_model_prefix
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found = LoadMap({}, {})
    renamed: dict[str, list[str]] = defaultdict(list)
    converted: dict[str, dict[str, str]] = defaultdict(dict)
    entries = contents.by_every_name()
    for stored in sorted(entries, key=dot_natural_key):
        name, pattern = rename_source_key(stored, renamings, converters, prefix, state)
        if name not in state and stored in state:
            name, pattern = rename_source_key(stored, [], [], prefix, state)
        found.names[stored] = name
        if name in state and pattern is None:
            renamed[contents.ties.get(stored, stored)].append(name)
        elif name in state:
            converted[name][stored] = pattern
    for stored, names in renamed.items():
        entry = entries[stored]
        found.groups[names[0]] = LoadGroup(
            [entry],
            read=partial(_under_names, entry.read, names),
            read_meta=partial(_under_names, partial(_meta_tensor, entry.spec), names),
        )
    for stored in entries:
        if names := renamed.get(contents.ties.get(stored, stored), []):
            found.names[stored] = names[0]
    for name, patterns in converted.items():
        conversion = partial(_to_model, model, by_pattern[next(iter(patterns.values()))], name, patterns)
        sources = {stored: entries[stored] for stored in patterns}
        found.groups[name] = LoadGroup(
            list(sources.values()),
            read=partial(_converted, conversion, sources),
            read_meta=partial(_result_metas, conversion, sources),
        )
    return found


def _under_names(read: Callable[[], torch.Tensor], names: list[str]) -> Tensors:
    return dict.fromkeys(names, read())


def _to_model(
    model: PreTrainedModel,
    converter: WeightConverter,
    name: str,
    patterns: Mapping[str, str],
    tensors: Tensors,
) -> Tensors:
    converter = copy.deepcopy(converter)
    for stored, pattern in patterns.items():
        converter.add_tensor(name, stored, pattern, tensors.pop(stored))
    results = converter.convert(name, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def as_stored(model: PreTrainedModel, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Convert entries from the model's names to the stored names. `to_store` selects the entries."""
    conversion = partial(_to_disk, model, transforms_of(model))
    metas = {name: _meta_tensor(entry.spec) for name, entry in entries.items()}
    stored = conversion(dict(metas))
    sources = {id(meta): name for name, meta in metas.items()}
    renamed = {sources[id(meta)]: name for name, meta in stored.items() if id(meta) in sources}
    result = {name: entries[source] for source, name in renamed.items()}
    rest = {name: entry for name, entry in entries.items() if name not in renamed}
    result |= _converted_entries(conversion, rest, {n: s for n, s in stored.items() if n not in result})
    return {name: result[name] for name in sorted(result, key=dot_natural_key)}


def _converted_entries(
    conversion: _Conversion, entries: dict[str, Entry], expected: Tensors
) -> dict[str, Entry]:
    """Describe the conversion's results, whose shapes `expected` gives.

    The entries are converted one layer at a time, unless doing so changes a result's shape.
    """
    layers: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name, entry in entries.items():
        layer = re.match(r"(.*?\.\d+\.)?", name)
        layers[layer[0] if layer else ""][name] = entry
    groups = list(layers.values())
    outputs = [_result_metas(conversion, group) for group in groups]
    if any(meta.shape != expected[name].shape for output in outputs for name, meta in output.items()):
        groups, outputs = [entries], [expected]
    patterns = [_patterns(conversion, group) for group in groups]

    @lru_cache(maxsize=1)
    def read_group(number: int) -> Tensors:
        return _values(conversion, groups[number], patterns[number])

    def read(number: int, name: str) -> torch.Tensor:
        return read_group(number)[name]

    result = {}
    for number, output in enumerate(outputs):
        for name, meta in output.items():
            nnz = patterns[number][name].nnz if name in patterns[number] else None
            result[name] = Entry(Spec(meta.dtype, tuple(meta.shape)), nnz, partial(read, number, name))
    return result


def stored_shapes(
    model: PreTrainedModel, transforms: Sequence[WeightTransform] | None
) -> dict[str, torch.Size]:
    """Return the dense shape of each tensor that saving the model would store."""
    state = to_store(model, model.state_dict())
    metas = {name: _meta_tensor(Spec(tensor.dtype, tuple(tensor.shape))) for name, tensor in state.items()}
    return {name: meta.shape for name, meta in _to_disk(model, transforms, metas).items()}


def to_store(model: PreTrainedModel, state: Mapping[str, torch.Tensor]) -> Tensors:
    """Return the state without the tensors that transformers does not save, such as tied duplicates."""
    # transformers recomputes these tensors on loading. A packed one is saved anyway, to keep its mask.
    ignored = {
        name for name in model._keys_to_ignore_on_save or () if not isinstance(state.get(name), SparseTensor)
    }
    kept = {name: tensor.detach() for name, tensor in state.items() if name not in ignored}
    for name, factor in _rescaled_weights(model):
        if name in kept:
            sharded.refuse_if_sharded(
                model, "RWKV has rescaled its weights, so run it in train mode before saving"
            )
            kept[name] = kept[name] * factor
    return remove_tied_weights_from_state_dict(kept, model)


def _rescaled_weights(model: PreTrainedModel) -> Iterator[tuple[str, int]]:
    """Yield the name and the divisor of each weight that RWKV has divided in place for eval mode.

    A loaded model divides them again, so they have to be stored undivided.
    """
    for prefix, module in model.named_modules():
        if getattr(module, "layers_are_rescaled", False) and (every := module.config.rescale_every) > 0:
            for number in range(every, len(module.blocks)):
                for layer in ("attention.output", "feed_forward.value"):
                    yield f"{prefix}.blocks.{number}.{layer}.weight".lstrip("."), 2 ** (number // every)


def _to_disk(
    model: PreTrainedModel, transforms: Sequence[WeightTransform] | None, tensors: Tensors
) -> Tensors:
    before = getattr(model, "_weight_conversions", None)
    model._weight_conversions = transforms  # `revert_weight_conversion` reads this attribute.
    try:
        return revert_weight_conversion(model, tensors)  # type: ignore[no-any-return]
    finally:
        model._weight_conversions = before


def _meta_tensor(spec: Spec) -> torch.Tensor:
    return torch.empty(spec.shape, dtype=spec.dtype, device="meta")


def _result_metas(conversion: _Conversion, entries: Mapping[str, Entry]) -> Tensors:
    return conversion({name: _meta_tensor(entry.spec) for name, entry in entries.items()})


def _converted(conversion: _Conversion, entries: Mapping[str, Entry]) -> Tensors:
    # A packed entry is needed for its mask and for its values, and is read once.
    entries = {n: e if e.nnz is None else e._replace(read=cache(e.read)) for n, e in entries.items()}
    return _values(conversion, entries, _patterns(conversion, entries))


def _patterns(conversion: _Conversion, entries: Mapping[str, Entry]) -> dict[str, Pattern]:
    """Return the mask of each result of the conversion that has pruned entries."""
    if all(entry.nnz is None for entry in entries.values()):
        return {}
    masks = conversion({name: _mask(entry) for name, entry in entries.items()})
    patterns = {name: Pattern.from_mask(mask.bool().reshape(-1)) for name, mask in masks.items()}
    return {name: pattern for name, pattern in patterns.items() if not pattern.full}


def _mask(entry: Entry) -> torch.Tensor:
    tensor = None if entry.nnz is None else entry.read()
    if isinstance(tensor, SparseTensor):
        return tensor.mask().cpu()
    return torch.ones(entry.spec.shape, dtype=torch.bool, device="cpu")


def _values(
    conversion: _Conversion, entries: Mapping[str, Entry], patterns: Mapping[str, Pattern]
) -> Tensors:
    """Return the conversion's results, packed under these masks."""
    results = conversion({name: entry.read().cpu().to_dense() for name, entry in entries.items()})
    for name, pattern in patterns.items():
        dense = results[name].contiguous()
        results[name] = packed = pack(dense, pattern, format_strides(dense.shape, torch.contiguous_format))
        if raw.values(packed).count_nonzero() != dense.count_nonzero():
            raise ValueError(
                f"transformers' conversion of {name!r} changes its zeros, so its mask cannot be converted: "
                "leave it dense, or store the model with sparsetensor.save"
            )
    return results
