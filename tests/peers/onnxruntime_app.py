"""An application of packages that call ONNX Runtime. It prints its answers as JSON."""

import json
import sys
from pathlib import Path

import numpy as np


def read_text():
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    image = Image.new("RGB", (480, 160), "white")
    lines = "The tide turns at noon\nBerth 42, north quay"
    ImageDraw.Draw(image).text((20, 25), lines, "black", ImageFont.load_default(36), spacing=24)
    result = RapidOCR()(np.array(image))
    return {"labels": result.txts, "scores": result.scores, "positions": result.boxes.tolist()}


def identify_files():
    from magika import Magika

    table = "name,depth,berth\n" + "".join(f"boat{n},{n / 7:.2f},{n % 5}\n" for n in range(60))
    records = json.dumps([{"name": f"boat{n}", "crew": [n, n + 1]} for n in range(40)], indent=2)
    magika = Magika()
    results = [magika.identify_bytes(each.encode()) for each in (Path(__file__).read_text(), table, records)]
    return {"labels": [each.output.label for each in results], "scores": [each.score for each in results]}


def syllables(rate):
    """A second of silence, two of something like "ba-ba-ba", and another of silence."""
    time = np.arange(2 * rate) / rate
    pitch, mouth = 130 + 25 * np.sin(5 * time) - 10 * time, np.abs(np.sin(4 * np.pi * time))
    phase, formants = 2 * np.pi * np.cumsum(pitch) / rate, (300 + 450 * mouth, 900 + 400 * mouth, 2500)
    voice = sum(
        np.sin(n * phase) / n * sum(1 / (1 + ((n * pitch - each) / 80) ** 2) for each in formants)
        for n in range(1, 25)
    )
    noise = np.random.default_rng(0).normal(0, 1e-3, 4 * rate)
    return (np.pad(voice * mouth, rate) + noise).astype("float32")


def find_speech():
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, scores, positions = load_silero_vad(onnx=True), [], []
    for rate in (16000, 8000):
        audio = torch.from_numpy(syllables(rate))
        positions += [list(each.values()) for each in get_speech_timestamps(audio, model, sampling_rate=rate)]
        scores += model.audio_forward(torch.stack([audio, audio.flip(0)]), rate).ravel().tolist()
    return {"labels": [], "scores": scores, "positions": positions}


if __name__ == "__main__":
    answers = {"rapidocr": read_text, "magika": identify_files, "silero-vad": find_speech}[sys.argv[1]]()
    print(json.dumps({"engine": sys.modules["onnxruntime"].__name__, **answers}))
