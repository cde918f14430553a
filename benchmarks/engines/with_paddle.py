"""PaddlePaddle's own static executor, on the same programs as Oarlock."""

import paddle

from engines.static_graph import prepare_step


class Engine:
    def __init__(self, place):
        if place != "cpu":
            raise ValueError("Paddle is benchmarked on the CPU only")
        paddle.enable_static()
        self.version = f"Paddle {paddle.__version__}"

    def feed(self, array):
        return array

    def prepare(self, case):
        place = paddle.CPUPlace()
        return prepare_step(paddle, paddle.static.Executor(place), place, case)

    def to_numpy(self, result):
        return result
