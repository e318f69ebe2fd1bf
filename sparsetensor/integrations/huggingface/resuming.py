"""A load hook that lets `load_state_dict` accept the raw tensors of a packed file.

Trainer resumes by reading the checkpoint file itself, and passes the stored values and masks to
`load_state_dict` as separate tensors.

A pickled model names the hook by this module's path, so it must stay importable from here.
"""

import torch
from transformers import PreTrainedModel

from ...base import text
from ...files import packed
from ...files.contents import contents_of
from . import conversions


def before_load(model: PreTrainedModel, state: dict[str, torch.Tensor], prefix: str, *rest: object) -> None:
    """Join stored values and masks into packed tensors, and give them the model's names."""
    if prefix or not any(key.endswith(packed.MASK_SUFFIXES) for key in state):
        return
    transforms = conversions.transforms_of(model) or []
    shapes = conversions.stored_shapes(model, transforms)
    tensors = {key: tensor for key, tensor in state.items() if not key.endswith(packed.MASK_SUFFIXES)}
    for name in tensors.keys() & shapes.keys():
        for mask in (state[key] for suffix in packed.MASK_SUFFIXES if (key := name + suffix) in state):
            try:
                tensors[name] = packed.from_stored_parts(tensors[name], mask, shapes[name])
            except ValueError as error:
                raise ValueError(f"the checkpoint does not fit the model: in {name!r}, {error}") from None
    if absent := [
        name for name, shape in shapes.items() if name not in tensors or tensors[name].shape != shape
    ]:
        raise ValueError(
            "these packed tensors are only a part of the model, or one shard: they lack "
            f"{text.some_names(absent)}. Load the whole folder, with from_pretrained"
        )
    load_map = conversions.map_to_model(model, contents_of(tensors), transforms)
    loaded = {name: tensors[key] for key, name in load_map.names.items() if name not in load_map.groups}
    for group in load_map.groups.values():
        loaded |= group.read()
    own = model.state_dict(keep_vars=True)
    by_identity = {id(own[name]): tensor for name, tensor in loaded.items() if name in own}
    state.clear()
    state.update(
        loaded, **{name: by_identity[id(held)] for name, held in own.items() if id(held) in by_identity}
    )
