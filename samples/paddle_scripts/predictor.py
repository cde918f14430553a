"""Exports the pretrained net, and serves it through the inference API at two batch sizes."""

import os

import paddle
from paddle import inference, static
from pretrain import classifier, five_digits

PREFIX = "output/served/inference"


def export():
    paddle.enable_static()
    image = static.data("image", [None, 64])
    probabilities = paddle.nn.functional.softmax(classifier("low")(image))
    exe = static.Executor(paddle.CPUPlace())
    exe.run(static.default_startup_program())
    static.load(static.default_main_program(), os.path.join(os.path.dirname(__file__), "pretrained"), exe)
    static.save_inference_model(PREFIX, [image], [probabilities], exe)


def serve(batches):
    config = inference.Config(f"{PREFIX}.json", f"{PREFIX}.pdiparams")
    config.disable_gpu()
    config.disable_glog_info()
    config.switch_ir_optim(True)
    predictor = inference.create_predictor(config)
    image = predictor.get_input_handle(predictor.get_input_names()[0])
    output = predictor.get_output_handle(predictor.get_output_names()[0])
    for batch in batches:
        image.reshape(batch.shape)
        image.copy_from_cpu(batch)
        predictor.run()
        yield from output.copy_to_cpu()


if __name__ == "__main__":
    export()
    images = five_digits(0)["image"]
    for probabilities in serve([images[:1], images[1:5]]):
        print(f"digit {probabilities.argmax()}, with probability {probabilities.max():.6f}")
