"""Makes Oarlock's modules answer to the paths that scripts use and that are no part of its own API."""

import functools
from types import ModuleType
from typing import Any

import oarlock
from oarlock import framework, static, version
from oarlock.compat import out_of_scope
from oarlock.compat.missing import paddle_names
from oarlock.io.batches import collate
from oarlock.scripts.resnet import BasicBlock, BottleneckBlock, ResNet
from oarlock.scripts.stubs import Stub

# Paddle's source files, which scripts import from: their folder, the public module that has their names,
# and the files. Each becomes that public module, unless Oarlock has a file there too.
_SOURCE_FILES = (
    ("", "", "framework"),
    ("", "fluid", "base"),
    ("distributed", "distributed", "collective communication parallel"),
    ("distributed.fleet", "distributed.fleet", "base"),
    ("distributed.fleet.base", "distributed.fleet", "distributed_strategy role_maker"),
    ("fluid", "fluid", "data_feeder lod_tensor parallel_executor"),
    ("fluid", "fluid.io", "reader"),
    ("fluid.layers", "fluid.layers", "control_flow io loss metric_op nn ops tensor"),
    ("framework", "", "framework random"),
    ("io", "io", "dataloader reader"),
    ("io.dataloader", "io", "batch_sampler collate dataset sampler worker"),
    ("metric", "metric", "metrics"),
    ("nn", "nn", "clip layer loss"),
    ("nn.layer", "nn", "activation common container conv distance layers loss norm pooling rnn transformer"),
    ("nn.functional", "nn.functional", "activation common conv distance input loss norm pooling vision"),
    ("nn.initializer", "nn.initializer", "assign constant initializer kaiming normal uniform xavier"),
    ("optimizer", "optimizer", "adadelta adagrad adam adamax adamw lamb momentum optimizer rmsprop sgd"),
    ("static", "static", "input io"),
    ("static.nn", "static.nn", "common control_flow sequence_lod"),
    ("tensor", "tensor", "attribute creation linalg logic manipulation math ops random search stat"),
)


def _module(path: str) -> ModuleType:
    return functools.reduce(getattr, filter(None, path.split(".")), oarlock)


def _add_source_file(folder: ModuleType, name: str, public: ModuleType) -> None:
    own = vars(folder).setdefault(name, public)
    if own is not public and isinstance(own, ModuleType) and own.__name__.startswith("oarlock."):
        # Copying the names in would hide builtins, such as `sum`, from the module's own code.
        def public_name(name: str) -> object:
            if name.startswith("_"):
                raise AttributeError(f"module {own.__name__!r} has no attribute {name!r}")
            return getattr(public, name)

        vars(own).setdefault("__getattr__", public_name)


def _add_stub(path: str) -> None:
    """At the name itself, or at the first module on the way to it that Oarlock lacks."""
    owner: object = oarlock
    reached = "paddle"
    for name in path.split("."):
        reached += f".{name}"
        if reached == f"paddle.{path}" or not hasattr(owner, name):
            lacking = f"Paddle has {reached}, but Oarlock does not; docs/paddle.md lists what is covered"
            setattr(owner, name, Stub(reached, lacking))
        owner = getattr(owner, name)
        if isinstance(owner, Stub):
            return


def _not_to_static(func: object = None) -> object:
    """Nothing is converted here, so exempting a function from conversion changes nothing."""
    return _not_to_static if func is None else func


@functools.cache
def add_paddle_paths() -> None:
    """This lasts for the rest of the process."""
    oarlock.__version__ = version.full_version
    vars(framework).update(Program=static.Program, Block=static.Block, Parameter=static.Parameter)
    vars(framework).update(core=oarlock.fluid.core)
    vars(oarlock.io).update(default_collate_fn=collate)
    for folder, public, files in _SOURCE_FILES:
        for name in files.split():
            _add_source_file(_module(folder), name, _module(public))
    for path in out_of_scope.NAMES:
        _add_stub(path)
    # Projects import Paddle's image transforms and ready-made models whether or not a run uses them.
    for path in ("vision", "vision.ops"):
        for name in paddle_names()[f"oarlock.{path}"].every - vars(_module(path)).keys():
            _add_stub(f"{path}.{name}")
    vars(_module("jit")).update(not_to_static=_not_to_static, ignore_module=lambda modules: None)
    models: Any = _module("vision.models")
    # Reading a stub's attribute makes a new stub, which the assignment keeps.
    models.resnet = models.resnet
    vars(models.resnet).update(BasicBlock=BasicBlock, BottleneckBlock=BottleneckBlock, ResNet=ResNet)
    models.ResNet = vars(_module("vision"))["ResNet"] = ResNet
