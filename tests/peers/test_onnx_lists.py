"""PyTorch's lists, splits and `squeeze(dim)`, and `NonMaxSuppression`, against ONNX Runtime."""

import io

import numpy as np
import onnxruntime
import pytest
import torch

import oarlock
from oarlock import static
from support.onnx_models import model_of

pytestmark = pytest.mark.filterwarnings("ignore")


def compare(model, feeds):
    session = onnxruntime.InferenceSession(model)
    program, names, fetches = oarlock.onnx.load(model)
    for arrays in feeds:
        feed = dict(zip(names, arrays, strict=False))
        for result, expected in zip(
            static.Executor().run(program, feed, fetches), session.run(None, feed), strict=True
        ):
            pairs = zip(result, expected, strict=True) if isinstance(expected, list) else [(result, expected)]
            for ours, theirs in pairs:
                np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6, strict=True)


def growing(x):
    pieces = []
    for i in range(x.size(0)):
        pieces.append(x[: i + 1] * 2)
    return torch.cat(pieces), torch.cat([each.t() for each in pieces], 1)


def recurrence(x):
    state, states = torch.zeros_like(x[0]), []
    for row in x.unbind(0):
        state = torch.tanh(state + row)
        states.append(state)
    return torch.stack(states, 1)


def chosen(x):
    rows = [x[0]]
    for i in range(x.size(0)):
        if bool(x[i, 0] > 0):
            rows.append(x[i] + rows[-1])
    return torch.stack(rows)


def replaced(x):
    rows = list(x.unbind(0))
    for i in range(1, len(rows)):
        rows[i] = rows[i - 1] + rows[i]
    return torch.stack(rows)


def pieces(x):
    return x.split(2, 1)


def repeated(x):
    return torch.repeat_interleave(x[:, 0], (x[:, 0].abs() * 2).long() + 1, dim=0)


def squeezed(x):
    return x.squeeze(1).softmax(-1), x.squeeze() + 1


def resized(x):
    return torch.nn.functional.interpolate(x[None], scale_factor=x.size(0) / 2 + 1.0, mode="linear")


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "function", [growing, recurrence, chosen, replaced, pieces, repeated, squeezed, resized]
)
def test_models_from_pytorch(function):
    module = Calling(function) if function is repeated else torch.jit.script(Calling(function))
    axes, file = {"x": {0: "rows", 1: "columns"}}, io.BytesIO()
    torch.onnx.export(module, (torch.ones(3, 4),), file, input_names=["x"], dynamic_axes=axes, dynamo=False)
    random = np.random.default_rng(0)
    compare(
        file.getvalue(), [[random.standard_normal(shape, "float32")] for shape in [(5, 3), (1, 4), (2, 1)]]
    )


@pytest.mark.parametrize("is_centred", [0, 1])
def test_non_max_suppression(is_centred):
    model = model_of(f"""g (float[B, N, 4] boxes, float[B, C, N] scores, int64[1] most,
        float[1] iou, float[1] low) => (int64[K, 3] kept) {{
        kept = NonMaxSuppression <center_point_box = {is_centred}> (boxes, scores, most, iou, low) }}""")
    random = np.random.default_rng(0)
    # Whole numbers make equal scores, boxes without area, and overlaps exactly at the threshold.
    first, sizes = random.integers(0, 40, (2, 1500, 2)), random.integers(-3, 12, (2, 1500, 2))
    boxes = np.concatenate([first, sizes if is_centred else first + sizes], -1).astype("float32")
    scores = random.integers(0, 50, (2, 3, 1500)).astype("float32")
    settings = [(2**62, 0.5, -1), (20, 0.25, 10), (700, 0, 3), (-1, 0.5, 0), (5, 1, 99)]
    feeds = [
        [boxes, scores, np.int64([most]), np.float32([iou]), np.float32([low])] for most, iou, low in settings
    ]
    compare(model.SerializeToString(), feeds)
