"""Profiles the samples' ResNet-18, and saves a screenshot of its plan's page as page.png.

The weights are random, so nothing is downloaded. It needs the samples' packages, Playwright and Chromium.
"""

import io
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

import oarlock
from oarlock import profiler, static

sys.path.insert(0, str(Path(__file__).parents[2] / "samples"))
from classify_photograph import resnet18

model = resnet18()
model.eval()
logits = model(static.data("image", [1, 3, 224, 224], "float32"))
feed = {"image": np.ones((1, 3, 224, 224), "float32")}
oarlock.set_num_threads(1)
executor = static.Executor(oarlock.CPUPlace())
executor.run(static.default_startup_program())
executor.run(feed=feed, fetch_list=[logits])
with profiler.profiler("CPU") as profile:
    for _ in range(20):
        executor.run(feed=feed, fetch_list=[logits])

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    path = Path(folder) / "resnet.html"
    static.dump(static.plan(static.default_main_program(), "cpu", [logits]), path, profile=profile)
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), chromium_sandbox=os.geteuid() != 0
    )
    page = browser.new_page(viewport={"width": 1080, "height": 860})
    page.goto(path.as_uri())
    for title in ("layer2", "layer2.0"):
        page.locator(".closed").filter(has=page.get_by_text(title, exact=True)).click()
    page.keyboard.press("+")
    page.keyboard.press("ArrowDown")
    page.mouse.move(0, 0)
    picture = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
picture.quantize(256, Image.Quantize.MAXCOVERAGE).save(Path(__file__).with_name("page.png"), optimize=True)
