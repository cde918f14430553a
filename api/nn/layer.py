"""The base class of layers."""

import contextlib
import copy
import re
import reprlib
import textwrap
import warnings
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from oarlock.arguments import Shape, Tensor
from oarlock.executor.runtime.scope import global_scope
from oarlock.framework import get_default_dtype
from oarlock.graph import unique_name
from oarlock.graph.dtypes import FLOATS, as_dtype
from oarlock.graph.loaded import state_key
from oarlock.graph.places import Place, as_place
from oarlock.graph.program import Parameter, Variable
from oarlock.nn import calls, state
from oarlock.nn.initializer import Initializer
from oarlock.nn.parameters import Attribute, new_parameter
from oarlock.tensor.creation import assign

__all__ = ["Layer"]

Sublayer = TypeVar("Sublayer", bound="Layer")
Member = TypeVar("Member", bound=Variable)
Item = TypeVar("Item")
_WORD_BOUNDARY = re.compile(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])")


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _variables_in(value: object) -> Iterator[Variable]:
    if isinstance(value, Variable):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _variables_in(each)


@dataclass(eq=False)
class Hook:
    """A function that is called around a layer's `forward`, until it is removed."""

    function: Callable[..., Any]
    hooks: list["Hook"]
    with_kwargs: bool
    always_call: bool = False

    def add(self, prepend: bool) -> "Hook":
        if not callable(self.function):
            raise TypeError(f"a hook must be callable, but it is {self.function!r}")
        self.hooks.insert(0 if prepend else len(self.hooks), self)
        return self

    def remove(self) -> None:
        if self in self.hooks:
            self.hooks.remove(self)

    def after(self, layer: "Layer", inputs: tuple[Any, ...], options: dict[str, Any], outputs: Any) -> Any:
        result = self.function(layer, inputs, *([options] if self.with_kwargs else []), outputs)
        return outputs if result is None else result


class _Members(UserDict[str, Item]):
    """A layer's attributes of one kind, by name. Setting or deleting an entry does so to the attribute."""

    def __init__(self, layer: "Layer", members: dict[str, Item]) -> None:
        self._layer, self.data = layer, members

    def __setitem__(self, name: str, member: Item) -> None:
        setattr(self._layer, name, member)
        self.data[name] = getattr(self._layer, name)

    def __delitem__(self, name: str) -> None:
        del self.data[name]
        delattr(self._layer, name)

    def copy(self) -> dict[str, Item]:  # type: ignore[override]
        return dict(self.data)


class Layer:
    """Owns the parameters, buffers and layers that are its attributes. A call appends `forward`'s ops."""

    # Paddle's layers keep their `name` argument, which subclasses pass on. Here it labels no op.
    _name: str | None = None

    def __init__(self, name_scope: str | None = None, dtype: Any = "float32") -> None:
        stem = name_scope or _WORD_BOUNDARY.sub("_", type(self).__name__).lower()
        self._full_name = unique_name.generate(stem)
        # As in Paddle, a layer that leaves `dtype` alone follows `set_default_dtype`.
        self._dtype = get_default_dtype() if isinstance(dtype, str) and dtype == "float32" else dtype
        self._pre_hooks: list[Hook] = []
        self._post_hooks: list[Hook] = []
        # Whether each registered buffer belongs in the state dictionary.
        self._registered: dict[str, bool] = {}
        self.training = True

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        self.full_name()
        with calls.calling(self):
            return self._forward_with_hooks(inputs, options)

    def _forward_with_hooks(self, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        pending, outputs = list(self._post_hooks), None
        try:
            for hook in list(self._pre_hooks):
                if hook.with_kwargs:
                    inputs, options = hook.function(self, inputs, options) or (inputs, options)
                elif (result := hook.function(self, inputs)) is not None:
                    inputs = result if isinstance(result, tuple) else (result,)
            outputs = self.forward(*inputs, **options)
            while pending:
                outputs = pending.pop(0).after(self, inputs, options, outputs)
        finally:
            for hook in pending:
                if hook.always_call:
                    # Hooks are left only after an error, which theirs must not hide.
                    with contextlib.suppress(Exception):
                        hook.after(self, inputs, options, outputs)
        return outputs

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> Hook:
        """`hook(layer, inputs)` is called before `forward`, and may return other inputs."""
        return Hook(hook, self._pre_hooks, with_kwargs).add(prepend)

    def register_forward_post_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> Hook:
        """`hook(layer, inputs, outputs)` is called after `forward`, and may return other outputs."""
        return Hook(hook, self._post_hooks, with_kwargs, always_call).add(prepend)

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

    def _check_member_name(self, name: object) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a member of a layer needs a string for a name, but got {name!r}")
        if hasattr(Layer, name) or name == "training":
            raise ValueError(f"every layer has an attribute {name!r} already; choose another name")

    def add_parameter(self, name: str, parameter: Parameter) -> Parameter:
        self._check_member_name(name)
        if parameter is not None and not isinstance(parameter, Parameter):
            raise TypeError(f"a parameter must come from create_parameter, but {name!r} is {parameter!r}")
        setattr(self, name, parameter)
        return parameter

    def add_sublayer(self, name: str, sublayer: Sublayer) -> Sublayer:
        self._check_member_name(name)
        if not isinstance(sublayer, Layer):
            raise TypeError(f"a sublayer must be an instance of nn.Layer, but {name!r} is {sublayer!r}")
        setattr(self, name, sublayer)
        return sublayer

    def register_buffer(self, name: str, tensor: Tensor | None, persistable: bool = True) -> None:
        """Adds state that no optimizer updates. The startup program gives it the value of `tensor`.

        Assigning a variable to the attribute appends a write. `persistable` puts it in `state_dict`.
        """
        owner = self.full_name()
        self._check_member_name(name)
        if hasattr(self, name) and name not in self._registered:
            raise ValueError(f"{type(self).__name__} has an attribute {name!r} already; choose another name")
        vars(self)[name] = None if tensor is None else state.new_buffer(owner, tensor)
        self._registered[name] = bool(persistable)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self).get("_registered", ()):
            super().__setattr__(name, value)
            if isinstance(value, Layer):
                calls.note_owner(value, self, name)
        elif value is None or vars(self).get(name) is None:
            self.register_buffer(name, value, self._registered[name])
        else:
            assign(value, vars(self)[name])

    @property
    def _sub_layers(self) -> "_Members[Layer]":
        """A layer that has two names is listed under both."""
        return _Members(self, {name: each for name, each in vars(self).items() if isinstance(each, Layer)})

    @property
    def _parameters(self) -> _Members[Parameter]:
        return _Members(
            self, {name: each for name, each in vars(self).items() if isinstance(each, Parameter)}
        )

    @property
    def _buffers(self) -> _Members[Variable]:
        buffers = {
            name: each
            for name, each in vars(self).items()
            if isinstance(each, Variable) and each.persistable and not isinstance(each, Parameter)
        }
        return _Members(self, buffers)

    def named_children(self) -> Iterator[tuple[str, "Layer"]]:
        seen: set[Layer] = set()
        for name, child in self._sub_layers.items():
            if child not in seen:
                seen.add(child)
                yield name, child

    def children(self) -> Iterator["Layer"]:
        return (child for _, child in self.named_children())

    def named_sublayers(
        self,
        prefix: str = "",
        include_self: bool = False,
        layers_set: set["Layer"] | None = None,
        remove_duplicate: bool = True,
    ) -> Iterator[tuple[str, "Layer"]]:
        """Depth first, leaving out `layers_set`. A layer that refers back to its owner adds nothing."""
        seen = set() if layers_set is None else layers_set
        pending: list[tuple[str, Layer, tuple[Layer, ...]]] = [(prefix, self, ())]
        while pending:
            path, layer, owners = pending.pop()
            if layer in seen or layer in owners:
                continue
            if remove_duplicate:
                seen.add(layer)
            if include_self or owners:
                yield path, layer
            children = reversed(layer._sub_layers.data.items())
            pending += [(_joined(path, name), child, (*owners, layer)) for name, child in children]

    def sublayers(self, include_self: bool = False) -> list["Layer"]:
        return [layer for _, layer in self.named_sublayers(include_self=include_self)]

    def _named(
        self,
        members: Callable[["Layer"], Mapping[str, Member]],
        prefix: str,
        include_sublayers: bool,
        remove_duplicate: bool,
    ) -> Iterator[tuple[str, Member]]:
        seen: set[object] = set()
        layers = self.named_sublayers(prefix, True, None, remove_duplicate)
        for path, layer in layers if include_sublayers else [(prefix, self)]:
            for name, member in members(layer).items():
                if not remove_duplicate or state_key(member.name) not in seen:
                    seen.add(state_key(member.name))
                    yield _joined(path, name), member

    def named_parameters(
        self, prefix: str = "", include_sublayers: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return self._named(lambda layer: layer._parameters, prefix, include_sublayers, remove_duplicate)

    def parameters(self, include_sublayers: bool = True) -> list[Parameter]:
        return [parameter for _, parameter in self.named_parameters(include_sublayers=include_sublayers)]

    def named_buffers(
        self, prefix: str = "", include_sublayers: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Variable]]:
        """Registered buffers, and any other attribute that is persistable and not a parameter."""
        return self._named(lambda layer: layer._buffers, prefix, include_sublayers, remove_duplicate)

    def buffers(self, include_sublayers: bool = True) -> list[Variable]:
        return [buffer for _, buffer in self.named_buffers(include_sublayers=include_sublayers)]

    def _own_state(self) -> dict[str, Variable]:
        kept = {name: each for name, each in self._buffers.items() if self._registered.get(name, True)}
        return {**self._parameters, **kept}

    def state_dict(
        self,
        destination: dict[str, Variable] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        use_hook: bool = True,
        keep_vars: bool = True,
    ) -> dict[str, Variable]:
        """Parameters and buffers by their paths, under each path that they have. The scope has the values."""
        destination = {} if destination is None else destination
        for path, variable in self._named(Layer._own_state, "", include_sublayers, False):
            destination[structured_name_prefix + path] = variable if keep_vars else variable.detach()
        return destination

    def set_state_dict(
        self, state_dict: Mapping[str, Any], use_structured_name: bool = True
    ) -> tuple[list[str], list[str]]:
        """Writes arrays, tensors or the values of other state to the global scope.

        The keys are those of `state_dict()`, or else the variables' names. Returns the keys that are missing
        and those that are unexpected.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"set_state_dict takes a dictionary, not {type(state_dict).__name__}")
        own = {path if use_structured_name else each.name: each for path, each in self.state_dict().items()}
        entries = [(key, each, state_dict[key]) for key, each in own.items() if key in state_dict]
        state.load(entries)
        loaded = {variable.name for _, variable, _ in entries}
        if skipped := [key for key, variable in own.items() if variable.name not in loaded]:
            others = f" and {len(skipped) - 1} more" if len(skipped) > 1 else ""
            warnings.warn(f"set_state_dict was given no value for {skipped[0]!r}{others}", stacklevel=2)
        return [key for key in own if key not in state_dict], [key for key in state_dict if key not in own]

    set_dict = load_dict = set_state_dict

    def apply(self, fn: Callable[["Layer"], object]) -> Self:
        """Calls `fn` on every layer, each after those that it owns."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self) -> Self:
        """Sets `training`, which `forward` may read. Ops that are already built do not change."""
        for layer in self.sublayers(include_self=True):
            layer.training = True
        return self

    def eval(self) -> Self:
        for layer in self.sublayers(include_self=True):
            layer.training = False
        return self

    def to(self, device: Place | str | None = None, dtype: Any = None, blocking: bool | None = None) -> Self:
        """Changes nothing: state moves to the place of the executor that runs it, and keeps its dtype."""
        if device is not None:
            as_place(device)
        for name, each in () if dtype is None else self.state_dict().items():
            if each.dtype in FLOATS and each.dtype != as_dtype(dtype):
                raise NotImplementedError(
                    f"Layer.to cannot change {name!r} from {each.dtype} to {as_dtype(dtype)}; call "
                    "set_default_dtype before making the layer, or use static.amp.decorate"
                )
        return self

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Fills a copy, which owns its sublayers as if they had been assigned."""
        vars(self).update(attributes)
        for name, child in self._sub_layers.items():
            calls.note_owner(child, self, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy has state of its own, with the same values. Other variables are shared."""
        clone = memo[id(self)] = copy.copy(self)
        with global_scope().lock.reading():
            for variable in _variables_in(vars(self)):
                if id(variable) not in memo:
                    memo[id(variable)] = state.copy_state(variable) if variable.persistable else variable
            Layer.__setstate__(clone, copy.deepcopy(vars(self), memo))
        clone._full_name = unique_name.generate(f"{self.full_name()}_deepcopy")
        return clone

    def extra_repr(self) -> str:
        """What `repr` says of this layer apart from its sublayers."""
        own = {**self._parameters, **self._buffers}
        return ", ".join(f"{name}={variable.meta}" for name, variable in own.items())

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        lines = "".join(f"\n({name}): {child!r}" for name, child in self._sub_layers.items())
        end = "\n)" if lines else ")"
        return f"{type(self).__name__}({self.extra_repr()}{textwrap.indent(lines, '  ')}{end}"
