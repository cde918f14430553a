"""The base class of layers, and the container that chains them."""

import re
from collections.abc import Iterator
from typing import Any, Self, TypeVar

from oarlock.arguments import Shape
from oarlock.graph import unique_name
from oarlock.graph.variable import Parameter
from oarlock.nn.initializer import Initializer
from oarlock.nn.parameters import Attribute, new_parameter

__all__ = ["Layer", "Sequential"]

Sublayer = TypeVar("Sublayer", bound="Layer")
_WORD_BOUNDARY = re.compile(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])")


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Layer:
    """Owns the parameters and layers that are its attributes. Calling it appends the ops of `forward`."""

    def __init__(self, name_scope: str | None = None, dtype: Any = "float32") -> None:
        stem = name_scope or _WORD_BOUNDARY.sub("_", type(self).__name__).lower()
        self._full_name = unique_name.generate(stem)
        self._dtype = dtype
        self.training = True

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.forward(*inputs, **options)

    def full_name(self) -> str:
        if "_full_name" not in vars(self):
            raise RuntimeError(f"{type(self).__name__}.__init__ must call super().__init__() first")
        return self._full_name

    def create_parameter(
        self,
        shape: Shape,
        attr: Attribute = None,
        dtype: Any = None,
        is_bias: bool = False,
        default_initializer: Initializer | None = None,
    ) -> Parameter:
        owner = self.full_name()
        dtype = self._dtype if dtype is None else dtype
        return new_parameter(owner, shape, dtype, attr, is_bias, default_initializer)

    def add_parameter(self, name: str, parameter: Parameter) -> Parameter:
        setattr(self, name, parameter)
        return parameter

    def add_sublayer(self, name: str, sublayer: Sublayer) -> Sublayer:
        if not isinstance(sublayer, Layer):
            raise TypeError(f"a sublayer must be an instance of nn.Layer, but {name!r} is {sublayer!r}")
        setattr(self, name, sublayer)
        return sublayer

    def named_children(self) -> Iterator[tuple[str, "Layer"]]:
        return ((name, value) for name, value in vars(self).items() if isinstance(value, Layer))

    def children(self) -> Iterator["Layer"]:
        return (child for _, child in self.named_children())

    def named_sublayers(self, prefix: str = "", include_self: bool = False) -> Iterator[tuple[str, "Layer"]]:
        """Depth first, and a shared layer only once."""
        seen: set[Layer] = set()
        pending: list[tuple[str, Layer]] = [(prefix, self)]
        while pending:
            path, layer = pending.pop()
            if layer not in seen:
                seen.add(layer)
                if include_self or layer is not self:
                    yield path, layer
                pending += reversed([(_joined(path, name), child) for name, child in layer.named_children()])

    def sublayers(self, include_self: bool = False) -> list["Layer"]:
        return [layer for _, layer in self.named_sublayers(include_self=include_self)]

    def named_parameters(
        self, prefix: str = "", include_sublayers: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        seen: set[str] = set()
        for path, layer in self.named_sublayers(prefix, True) if include_sublayers else [(prefix, self)]:
            for name, value in vars(layer).items():
                if isinstance(value, Parameter) and value.name not in seen:
                    seen.add(value.name)
                    yield _joined(path, name), value

    def parameters(self, include_sublayers: bool = True) -> list[Parameter]:
        return [parameter for _, parameter in self.named_parameters(include_sublayers=include_sublayers)]

    def train(self) -> Self:
        """Sets `training`, which `forward` may read. Ops that are already built do not change."""
        for layer in self.sublayers(include_self=True):
            layer.training = True
        return self

    def eval(self) -> Self:
        for layer in self.sublayers(include_self=True):
            layer.training = False
        return self


class Sequential(Layer):
    """Takes layers, or (name, layer) pairs, and calls each on the result of the one before."""

    def __init__(self, *layers: Layer | tuple[str, Layer]) -> None:
        super().__init__()
        for position, layer in enumerate(layers):
            is_named = isinstance(layer, tuple | list) and len(layer) == 2 and isinstance(layer[0], str)
            entry: Any = layer if is_named else (str(position), layer)
            self.add_sublayer(*entry)

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input

    def __iter__(self) -> Iterator[Layer]:
        return self.children()

    def __len__(self) -> int:
        return len(list(self.children()))

    def __getitem__(self, key: int | str | slice) -> Layer:
        if isinstance(key, str):
            return dict(self.named_children())[key]
        return Sequential(*list(self)[key]) if isinstance(key, slice) else list(self)[key]
