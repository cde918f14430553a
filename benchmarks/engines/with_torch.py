"""PyTorch with fused Adam or AdamW, eager or under `torch.compile`."""

import functools
from types import SimpleNamespace

import torch

from workloads import LEARNING_RATE, LSTM, BatchNorm, Convolution, Embedding, EmbeddingSum, Filter, LayerNorm


def attention(*operands, is_causal=False):
    by_head = (each.transpose(1, 2) for each in operands)
    return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=is_causal).transpose(1, 2)


OPS = SimpleNamespace(
    abs=torch.abs,
    tanh=torch.tanh,
    sigmoid=torch.sigmoid,
    relu=torch.relu,
    max_pool=torch.nn.functional.max_pool2d,
    flatten=lambda x: torch.flatten(x, 1),
    cross_entropy=torch.nn.functional.cross_entropy,
    gelu=torch.nn.functional.gelu,
    attention=attention,
    mean_square_error=torch.nn.functional.mse_loss,
    add=torch.add,
    relu6=torch.nn.functional.relu6,
    dropout=torch.nn.functional.dropout,
    causal_attention=functools.partial(attention, is_causal=True),
    binary_cross_entropy=torch.nn.functional.binary_cross_entropy_with_logits,
)


class PaddedConvolution(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(weight).to(memory_format=torch.channels_last))

    def forward(self, x, stride=1, groups=1):
        return torch.nn.functional.conv2d(x, self.weight, None, stride, self.weight.shape[-1] // 2, 1, groups)


def make_layer(values, device):
    if isinstance(values, EmbeddingSum):
        table = torch.tensor(values.weight, device=device)
        return torch.nn.EmbeddingBag.from_pretrained(table, freeze=False, mode="sum", sparse=True)
    if isinstance(values, Embedding):
        return torch.nn.Embedding.from_pretrained(torch.tensor(values.weight, device=device), freeze=False)
    if isinstance(values, LSTM):
        layer = torch.nn.LSTM(values.weight_ih_l0.shape[1], values.weight_hh_l0.shape[1], batch_first=True)
        layer.load_state_dict({name: torch.from_numpy(each) for name, each in values._asdict().items()})
        return layer.to(device)
    if isinstance(values, Filter):
        return PaddedConvolution(values.weight).to(device)
    weight, bias = torch.from_numpy(values.weight), torch.from_numpy(values.bias)
    if isinstance(values, Convolution):
        outputs, inputs, *kernel_size = weight.shape
        # A channels-last filter keeps the activations that way too, which makes the step faster.
        layer = torch.nn.Conv2d(inputs, outputs, kernel_size).to(memory_format=torch.channels_last)
    elif isinstance(values, BatchNorm):
        layer = torch.nn.BatchNorm2d(len(weight))
    elif isinstance(values, LayerNorm):
        layer = torch.nn.LayerNorm(len(weight))
    else:
        layer, weight = torch.nn.Linear(*weight.shape), weight.T
    layer.load_state_dict(layer.state_dict() | {"weight": weight, "bias": bias})
    return layer.to(device)


class Engine:
    def __init__(self, place, compiled=False):
        self.version = f"PyTorch {torch.__version__}"
        self.on_gpu = place == "gpu"
        self.device = "cuda" if self.on_gpu else "cpu"
        self.compiled = compiled
        if self.on_gpu:
            torch.set_float32_matmul_precision("highest")
            torch.backends.cudnn.allow_tf32 = False
            torch.cuda.synchronize()  # Starts the device now, as the other engines do.

    def feed(self, array):
        return torch.from_numpy(array).to(self.device) if self.on_gpu else array

    def prepare(self, case):
        layers = [make_layer(values, self.device) for values in case.layers]
        evaluate = functools.partial(case.function, OPS, layers)
        if case.precision != "float32":
            evaluate = torch.autocast(self.device, getattr(torch, case.precision))(evaluate)
        if case.kind == "train":
            run = self.training(evaluate, layers, case.optimizer, case.rate_decay)
        elif case.kind == "gradient":
            run = self.gradient(evaluate)
        else:
            for layer in layers:
                layer.requires_grad_(False)
            run = self.compile(evaluate)
        if not self.on_gpu:
            return lambda *feeds: run(*map(torch.from_numpy, feeds)).numpy()
        wait = torch.cuda.current_stream().synchronize

        def step(*feeds):
            result = run(*feeds)
            wait()
            return result

        return step

    def compile(self, function):
        # Workloads that share a process and a function must not push each other onto dynamic shapes.
        return torch.compile(function, dynamic=False) if self.compiled else function

    def gradient(self, evaluate):
        if self.compiled:
            # Traced whole, so that the compiler can drop the forward pass.
            return self.compile(torch.func.grad(lambda *feeds: evaluate(*feeds).sum()))
        one = torch.ones((), device=self.device)

        def run(first, *others):
            first = first.detach().requires_grad_()
            value = evaluate(first, *others)
            return torch.autograd.grad(value, first, one.expand_as(value))[0]

        return run

    def training(self, evaluate, layers, name, rate_decay):
        parameters = [parameter for layer in layers for parameter in layer.parameters()]
        # Fused SGD takes no sparse gradient.
        optimizer = getattr(torch.optim, name)(parameters, lr=LEARNING_RATE, fused=name != "SGD")
        scheduler = None
        if rate_decay:
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + rate_decay * step))
        evaluate = self.compile(evaluate)

        def run(*feeds):
            optimizer.zero_grad()
            loss = evaluate(*feeds)
            loss.backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
            return loss.detach()

        return run

    def to_numpy(self, result):
        return result.cpu().numpy() if self.on_gpu else result
