"""Naming, building and attaching the user's layers, each of which is a module or a factory."""

from collections.abc import Callable, Iterable, Mapping

from torch import nn

from ..base import generators

# A module, or a factory: a function without arguments that makes one.
Layer = nn.Module | Callable[[], nn.Module]
Layers = Iterable[Layer] | Mapping[str, Layer]


def by_name(layers: Layers | nn.Module) -> dict[str, Layer]:
    """Check the layers, and return them in order by name. Those of a list are named by their index."""
    if isinstance(layers, nn.Module):
        if (
            not isinstance(layers, nn.ModuleList | nn.ModuleDict)
            and type(layers).forward is not nn.Sequential.forward
        ):
            raise TypeError(
                f"a {type(layers).__name__} has a forward of its own, which a pipeline cannot cut: pass its "
                "layers in order, as a list, a dict or an nn.Sequential"
            )
        layers = {
            name: m for name, m in layers.named_modules(remove_duplicate=False) if name and "." not in name
        }
    if not isinstance(layers, Iterable):
        raise TypeError(f"layers must be a list, a dict or an nn.Sequential, not a {type(layers).__name__}")
    named = dict(layers) if isinstance(layers, Mapping) else {str(i): layer for i, layer in enumerate(layers)}
    for name, layer in named.items():
        if not (isinstance(name, str) and all(name.split("."))):
            raise ValueError(f"{name!r} cannot be a layer's name")
        if any(".".join(name.split(".")[:end]) in named for end in range(1, name.count(".") + 1)):
            raise ValueError(f"layer {name!r} would be a submodule of another layer: rename it")
        if not callable(layer):
            raise TypeError(
                f"layer {name!r} is a {type(layer).__name__}, not a module or a function that makes one"
            )
    return named


def build(name: str, layer: Layer, seed: int) -> nn.Module:
    """Return the layer as a module, calling it if it is a factory.

    A factory runs under its own seed, so it builds the same layer on any rank and for any number of ranks.
    """
    if not isinstance(layer, nn.Module):
        with generators.seeded(seed):
            try:
                layer = layer()
            except TypeError as error:
                error.add_note(
                    f"Layer {name!r} is not an nn.Module, so it was called without arguments, as a factory. "
                    "To use a function as a layer, wrap it in a module."
                )
                raise
    if not isinstance(layer, nn.Module):
        raise TypeError(f"the factory of layer {name!r} returned a {type(layer).__name__}, not an nn.Module")
    return layer


def check_materialised(name: str, layer: nn.Module) -> None:
    """Raise ValueError if the layer has a lazy tensor, or one on the meta device."""
    for key, tensor in (*layer.named_parameters(name), *layer.named_buffers(name)):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{key!r} is lazy and has no shape yet: give its layer a size")
        if tensor.is_meta:
            raise ValueError(f"{key!r} is on the meta device: pass a factory that builds its layer for real")


def attach(root: nn.Module, name: str, layer: nn.Module) -> None:
    """Add the layer to `root` under its dotted name, so that its state dict keys match the model's."""
    *path, leaf = name.split(".")
    for part in path:
        if part not in dict(root.named_children()):
            root.add_module(part, nn.Module())
        root = root.get_submodule(part)
    root.add_module(leaf, layer)
