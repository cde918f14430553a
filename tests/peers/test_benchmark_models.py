"""The benchmarks' models with random weights are the same in Oarlock and in PyTorch."""

import numpy as np
import pytest

from engines import ENGINES
from workloads import WORKLOADS


@pytest.mark.parametrize("name", ["distilbert_random_bf16", "vit_random_bf16", "smollm2_random"])
def test_the_engines_agree_in_float32(name):
    workload = WORKLOADS[name]
    case = workload.build(np.random.default_rng(0), *workload.tiny_sizes)
    engines = (ENGINES[each].load("cpu", default_allocator=True) for each in ("oarlock-reference", "torch"))
    ours, theirs = (engine.prepare(case)(*case.feeds) for engine in engines)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)
