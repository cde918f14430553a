"""What to use in place of the well-known names of fluid that Oarlock lacks."""

import sys
from collections.abc import Callable, Iterable
from typing import NoReturn

from oarlock.compat.missing import error_for
from oarlock.graph.errors import suggest

# By module: the names, with spaces between them, and the advice.
INSTEAD = {
    "layers": {
        "While": "use layers.while_loop",
        "IfElse": "use paddle.where",
        "StaticRNN DynamicRNN rnn RNNCell GRUCell LSTMCell lstm_unit gru_unit": (
            "use paddle.nn.RNN with a cell, or layers.while_loop, on a batch from layers.sequence_pad"
        ),
        "dynamic_lstm dynamic_lstmp dynamic_gru lstm": (
            "use paddle.nn.LSTM or paddle.nn.GRU with sequence_length, on a batch from layers.sequence_pad"
        ),
        "beam_search beam_search_decode": "use layers.BeamSearchDecoder and layers.dynamic_decode",
        "warpctc": "use paddle.nn.functional.ctc_loss",
        "py_reader create_py_reader_by_data read_file double_buffer": (
            "loop over fluid.io.DataLoader.from_generator(feed_list), and feed each batch"
        ),
        "lod_reset lod_append": "feed the sequences with fluid.create_lod_tensor",
        "nce hsigmoid sampled_softmax_with_cross_entropy": "use layers.softmax_with_cross_entropy",
        "data_norm inplace_abn": "use layers.batch_norm",
    },
    "io": {"multiprocess_reader": "use xmap_readers, or paddle.io.DataLoader with num_workers"},
    "optimizer": {
        "DGCMomentumOptimizer LarsMomentum LarsMomentumOptimizer": "use Momentum or Lamb",
        "DecayedAdagrad DecayedAdagradOptimizer": "use RMSProp",
        "Ftrl FtrlOptimizer": "use Adagrad",
        "ModelAverage": "use ExponentialMovingAverage",
        "PipelineOptimizer LookaheadOptimizer": "use the inner optimizer by itself",
    },
}


def advising(module: str, public: Iterable[str]) -> Callable[[str], NoReturn]:
    """A `__getattr__` for `fluid.<module>`."""
    advice = {name: text for names, text in INSTEAD[module].items() for name in names.split()}

    def missing(name: str) -> NoReturn:
        message = f"Oarlock has no fluid.{module}.{name}"
        if name.startswith("_"):
            raise AttributeError(message)
        message += (
            f"; instead, {advice[name]}"
            if name in advice
            else f"{suggest(name, public)}; docs/fluid.md lists what is covered"
        )
        raise error_for(sys._getframe(1), message, f"oarlock.fluid.{module}")

    return missing
