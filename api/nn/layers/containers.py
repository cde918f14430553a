"""Layers that hold other layers, or parameters, in order or by name."""

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self, SupportsIndex

from oarlock.graph.program import Parameter
from oarlock.nn.layer import Layer

__all__ = ["Identity", "LayerDict", "LayerList", "ParameterDict", "ParameterList", "Sequential"]


class Identity(Layer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class _OrderedLayers(Layer):
    """A layer is named by its position, unless it was given a name."""

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._sub_layers.values())

    def __len__(self) -> int:
        return len(self._sub_layers)

    def _name_at(self, key: SupportsIndex | str) -> str:
        if isinstance(key, str):
            return key
        if not -len(self) <= key.__index__() < len(self):
            raise IndexError(f"index {key} is out of range for {len(self)} layers")
        return list(self._sub_layers)[key]

    def __setitem__(self, key: SupportsIndex | str, layer: Layer) -> None:
        self.add_sublayer(self._name_at(key), layer)

    def __delitem__(self, key: SupportsIndex | str | slice) -> None:
        names = list(self._sub_layers)[key] if isinstance(key, slice) else [self._name_at(key)]
        for name in names:
            delattr(self, name)
        self._renumber(list(self._sub_layers.items()))

    def _renumber(self, entries: list[tuple[str, Layer]]) -> None:
        for name in self._sub_layers:
            delattr(self, name)
        for position, (name, layer) in enumerate(entries):
            self.add_sublayer(str(position) if name.isdigit() else name, layer)

    def append(self, sublayer: Layer) -> Self:
        position = len(self)
        while hasattr(self, str(position)):
            position += 1
        self.add_sublayer(str(position), sublayer)
        return self

    def extend(self, sublayers: Iterable[Layer]) -> Self:
        for sublayer in list(sublayers):
            self.append(sublayer)
        return self

    def insert(self, index: int, sublayer: Layer) -> Self:
        if not -len(self) <= index <= len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} layers")
        *entries, added = self.append(sublayer)._sub_layers.items()
        entries.insert(index, added)
        self._renumber(entries)
        return self


class Sequential(_OrderedLayers):
    """Takes layers, (name, layer) pairs or a dictionary, and calls each on the result of the one before."""

    def __init__(self, *layers: Layer | tuple[str, Layer] | Mapping[str, Layer]) -> None:
        super().__init__()
        given: Any = layers[0].items() if len(layers) == 1 and isinstance(layers[0], Mapping) else layers
        for position, layer in enumerate(given):
            is_named = isinstance(layer, tuple | list) and len(layer) == 2 and isinstance(layer[0], str)
            name, layer = layer if is_named else (str(position), layer)
            if name in self._sub_layers:
                raise ValueError(f"two layers of a Sequential are named {name!r}")
            self.add_sublayer(name, layer)

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input

    def __getitem__(self, key: SupportsIndex | str | slice) -> Any:
        return (
            Sequential(*list(self)[key]) if isinstance(key, slice) else self._sub_layers[self._name_at(key)]
        )


class LayerList(_OrderedLayers):
    def __init__(self, sublayers: Iterable[Layer] | None = None) -> None:
        super().__init__()
        self.extend(() if sublayers is None else sublayers)

    def __getitem__(self, key: SupportsIndex | slice) -> Any:
        return LayerList(list(self)[key]) if isinstance(key, slice) else self._sub_layers[self._name_at(key)]

    def __iadd__(self, sublayers: Iterable[Layer]) -> Self:
        return self.extend(sublayers)

    def __add__(self, sublayers: Iterable[Layer]) -> "LayerList":
        return LayerList([*self, *sublayers])

    def pop(self, key: SupportsIndex | slice = -1) -> Any:
        removed = self[key]
        del self[key]
        return removed


class _Dictionary(Layer):
    """Its entries are attributes, as they are for any layer, so no key can be the name of a method."""

    def _entries(self) -> Mapping[str, Any]:
        raise NotImplementedError

    def _add(self, key: str, value: Any) -> None:
        raise NotImplementedError

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(key, str) and hasattr(type(self), key):
            raise ValueError(f"{key!r} is a method of {type(self).__name__}; choose another key")
        self._add(key, value)

    def __getitem__(self, key: str) -> Any:
        return self._entries()[key]

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries())

    def __len__(self) -> int:
        return len(self._entries())

    def keys(self) -> KeysView[str]:
        return self._entries().keys()

    def values(self) -> ValuesView[Any]:
        return self._entries().values()

    def items(self) -> ItemsView[str, Any]:
        return self._entries().items()

    def pop(self, key: str) -> Any:
        removed = self[key]
        delattr(self, key)
        return removed

    def clear(self) -> None:
        for key in self:
            self.pop(key)

    def update(self, entries: Any) -> None:
        """Takes a dictionary, or (key, value) pairs."""
        for key, value in dict(entries).items():
            self[key] = value


class LayerDict(_Dictionary):
    def __init__(self, sublayers: Mapping[str, Layer] | Iterable[tuple[str, Layer]] | None = None) -> None:
        super().__init__()
        self.update(sublayers or ())

    def _entries(self) -> Mapping[str, Layer]:
        return self._sub_layers

    def _add(self, key: str, value: Layer) -> None:
        self.add_sublayer(key, value)


class ParameterDict(_Dictionary):
    def __init__(
        self, parameters: Mapping[str, Parameter] | Iterable[tuple[str, Parameter]] | None = None
    ) -> None:
        super().__init__()
        self.update(parameters or ())

    def _entries(self) -> Mapping[str, Parameter]:
        return self._parameters

    def _add(self, key: str, value: Parameter) -> None:
        self.add_parameter(key, value)


class ParameterList(Layer):
    def __init__(self, parameters: Iterable[Parameter] | None = None) -> None:
        super().__init__()
        for parameter in () if parameters is None else parameters:
            self.append(parameter)

    def append(self, parameter: Parameter) -> Self:
        self.add_parameter(str(len(self)), parameter)
        return self

    def __getitem__(self, index: SupportsIndex) -> Parameter:
        return list(self)[index]

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self._parameters.values())

    def __len__(self) -> int:
        return len(self._parameters)
