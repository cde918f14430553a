"""PyTorch with fused Adam or AdamW, eager or under `torch.compile`, which may use CUDA graphs."""

import functools
from types import SimpleNamespace

import torch

from cases import (
    LEARNING_RATE,
    LSTM,
    BatchNorm,
    Convolution,
    Embedding,
    EmbeddingSum,
    Filter,
    LayerNorm,
    Projection,
    RMSNorm,
)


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
    concat=torch.cat,
    permute=torch.permute,
    silu=torch.nn.functional.silu,
    relu6=torch.nn.functional.relu6,
    dropout=torch.nn.functional.dropout,
    causal_attention=functools.partial(attention, is_causal=True),
    binary_cross_entropy=torch.nn.functional.binary_cross_entropy_with_logits,
)


class BareConvolution(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(weight).to(memory_format=torch.channels_last))

    def forward(self, x, stride, padding, groups):
        return torch.nn.functional.conv2d(x, self.weight, None, stride, padding, 1, groups)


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
        return BareConvolution(values.weight).to(device)
    weight = torch.from_numpy(values.weight)
    if isinstance(values, Convolution):
        outputs, inputs, *kernel_size = weight.shape
        # A channels-last filter keeps the activations that way too, which makes the step faster.
        layer = torch.nn.Conv2d(inputs, outputs, kernel_size).to(memory_format=torch.channels_last)
    elif isinstance(values, BatchNorm):
        layer = torch.nn.BatchNorm2d(len(weight))
    elif isinstance(values, LayerNorm):
        layer = torch.nn.LayerNorm(len(weight))
    elif isinstance(values, RMSNorm):
        layer = torch.nn.RMSNorm(len(weight), 1e-5)
    else:
        layer, weight = torch.nn.Linear(*weight.shape, bias=not isinstance(values, Projection)), weight.T
    given = {name: torch.from_numpy(each) for name, each in values._asdict().items()}
    layer.load_state_dict(layer.state_dict() | given | {"weight": weight})
    return layer.to(device)


class Engine:
    def __init__(self, place, compiled=False, mode=None):
        self.version = f"PyTorch {torch.__version__}"
        self.on_gpu = place == "gpu"
        self.device = "cuda" if self.on_gpu else "cpu"
        self.compiled, self.mode = compiled, mode
        if self.on_gpu:
            torch.set_float32_matmul_precision("highest")
            torch.backends.cudnn.allow_tf32 = False
            torch.backends.cudnn.benchmark = True
            torch.cuda.synchronize()  # Starts the device now, as the other engines do.

    def feed(self, array):
        return torch.from_numpy(array).to(self.device) if self.on_gpu else array

    def prepare(self, case):
        layers = [make_layer(values, self.device) for values in case.layers]
        evaluate = functools.partial(case.function, OPS, layers)
        dtype = getattr(torch, case.precision)
        if case.kind in ("forward", "generate"):
            # `autocast` would round the weights again in each step.
            for layer in layers:
                layer.to(dtype).eval().requires_grad_(False)
        elif dtype != torch.float32:
            evaluate = torch.autocast(self.device, dtype)(evaluate)
        if case.kind == "train":
            run = self.training(evaluate, layers, case.optimizer, case.rate_decay)
        elif case.kind == "gradient":
            run = self.gradient(evaluate)
        elif case.kind == "generate":
            run = self.generation(evaluate, case, dtype)
        else:
            run = self.compile(evaluate) if dtype == torch.float32 else self.rounded(evaluate, dtype)
        if not self.on_gpu:
            return lambda *feeds: run(*map(torch.from_numpy, feeds)).numpy()
        wait = torch.cuda.current_stream().synchronize

        def step(*feeds):
            result = run(*feeds)
            wait()
            return result

        return step

    def compile(self, function):
        return torch.compile(function, dynamic=False, mode=self.mode) if self.compiled else function

    def rounded(self, evaluate, dtype):
        def run(*feeds):
            return evaluate(*(each.to(dtype) if each.is_floating_point() else each for each in feeds)).float()

        return torch.no_grad()(self.compile(run))

    def generation(self, evaluate, case, dtype):
        """Eager code attends to a slice of the KV cache. Compiled code needs one shape, and so a mask."""
        (batch, tokens), (depth, heads, size) = case.feeds[0].shape, case.cache_sizes
        zeros = functools.partial(torch.zeros, device=self.device)
        keys, values = (
            [zeros(batch, heads, tokens, size, dtype=dtype) for _ in range(depth)] for _ in range(2)
        )
        likeliest, highest = zeros(batch, dtype=torch.int64), zeros(batch, tokens)
        positions = torch.arange(tokens, device=self.device)
        for each in (*keys, *values, likeliest, highest, positions):
            # CUDA graphs are not used for code that writes to other inputs.
            torch._dynamo.mark_static_address(each)

        def decode(given, position):
            is_seen = (positions <= position)[None] if self.compiled else None
            end = tokens if self.compiled else position.stop

            def attend(layer, query, key, value):
                keys[layer][:, :, position] = key.transpose(1, 2)
                values[layer][:, :, position] = value.transpose(1, 2)
                seen = keys[layer][:, :, :end], values[layer][:, :, :end]
                return torch.nn.functional.scaled_dot_product_attention(
                    query.transpose(1, 2), *seen, is_seen, enable_gqa=True
                ).transpose(1, 2)

            ids = given[:, position][:, 0]
            best = evaluate(torch.where(ids < 0, likeliest, ids), position, attend).max(-1)
            highest[:, position] = best.values[:, None].float()
            likeliest.copy_(best.indices)

        decode = self.compile(decode)
        indices = [
            torch.tensor([n], device=self.device) if self.compiled else slice(n, n + 1) for n in range(tokens)
        ]

        @torch.no_grad()
        def run(given):
            for position in indices:
                decode(given, position)
            return highest.clone()

        return run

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

    def free_cached_memory(self):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def peak_device_bytes(self):
        return torch.cuda.max_memory_reserved()

    def to_numpy(self, result):
        return result.cpu().numpy() if self.on_gpu else result
