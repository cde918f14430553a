"""The parts of Paddle that Oarlock leaves out on purpose, each with what to use instead.

Errors at run time, `oarlock script --check` and the manual's table all come from `SUBJECTS`.
"""

from collections.abc import Callable
from typing import NamedTuple, NoReturn


class Subject(NamedTuple):
    title: str
    instead: str
    # Paths below `paddle`, with spaces between them. A module stands for everything in it.
    names: str
    # Each as its class and its name.
    methods: str = ""


SUBJECTS = (
    Subject(
        "dynamic-graph mode",
        "build a static program, train it with optimizer.minimize(loss), and fetch values with "
        "static.Executor",
        "disable_static Model callbacks hapi summary flops DataParallel enable_grad set_grad_enabled "
        "fluid.dygraph fluid.enable_dygraph fluid.enable_imperative",
        "Tensor.backward Tensor.clear_gradient Optimizer.step Optimizer.clear_grad GradScaler.step "
        "GradScaler.update GradScaler.unscale_",
    ),
    Subject(
        "dynamic-graph gradients",
        "use static.gradients, which can be nested",
        "grad autograd incubate.autograd",
    ),
    Subject(
        "converting dynamic graphs",
        "call the layer on static.data, and save with static.save_inference_model, or with onnx.export for "
        "other runtimes",
        "jit",
    ),
    Subject(
        "parameter-server training",
        "use embedding(sparse=True) for a large table, and fleet's collective mode for several machines",
        "distributed.ps distributed.transpiler distributed.CountFilterEntry distributed.ProbabilityEntry "
        "distributed.ShowClickEntry distributed.fleet.init_server distributed.fleet.run_server "
        "distributed.fleet.init_worker distributed.fleet.stop_worker incubate.distributed.fleet "
        "static.nn.sparse_embedding fluid.DistributeTranspiler fluid.DistributeTranspilerConfig "
        "fluid.transpiler fluid.incubate",
    ),
    Subject(
        "training from a file data set",
        "loop over an io.DataLoader, and pass each batch to Executor.run",
        "distributed.InMemoryDataset distributed.QueueDataset distributed.fleet.MultiSlotDataGenerator "
        "distributed.fleet.MultiSlotStringDataGenerator fluid.DatasetFactory fluid.dataset",
        "Executor.train_from_dataset Executor.infer_from_dataset",
    ),
    Subject(
        "auto-parallel training",
        "keep the whole model on each rank, and share out the batch with fleet.distributed_optimizer",
        "distributed.auto_parallel distributed.fleet.auto distributed.ProcessMesh distributed.DistAttr "
        "distributed.DistModel distributed.Strategy distributed.Shard distributed.Replicate "
        "distributed.Partial distributed.parallelize distributed.reshard distributed.shard_tensor "
        "distributed.shard_layer distributed.shard_optimizer distributed.shard_dataloader "
        "distributed.to_static",
    ),
    Subject(
        "downloading data sets and weights",
        "fetch the files yourself, and read them in an io.Dataset",
        "dataset vision.datasets text.datasets text.Conll05st text.Imdb text.Imikolov text.Movielens "
        "text.UCIHousing text.WMT14 text.WMT16 audio.datasets hub utils.download",
    ),
)
NAMES = {name: subject for subject in SUBJECTS for name in subject.names.split()}
METHODS = {method: subject for subject in SUBJECTS for method in subject.methods.split()}


def refusal(path: str) -> str | None:
    """The message, if a path such as `paddle.jit.save` or `Tensor.backward` is out of scope."""
    top, *parts = path.split(".")
    subject = METHODS.get(path)
    while top == "paddle" and parts and not subject:
        subject = NAMES.get(".".join(parts))
        parts.pop()
    return subject and f"{path} is for {subject.title}, which Oarlock leaves out; instead, {subject.instead}"


def refusing(path: str) -> Callable[..., NoReturn]:
    """A function or method that exists only to say that it is out of scope."""

    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError(refusal(path))

    return refuse
