"""Profiles MiniLM as docs/debugging.md does, and saves a screenshot of its page as page.png.

It downloads the model, and needs the samples' packages, Playwright and Chromium.
"""

import io
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download
from PIL import Image
from playwright.sync_api import sync_playwright

model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    path = Path(folder) / "page.html"
    command = ["oarlock", "profile", model, "--shape", "8,512", "--graph", str(path)]
    subprocess.run([sys.executable, "-m", *command], check=True, stdout=subprocess.DEVNULL)
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), chromium_sandbox=os.geteuid() != 0
    )
    page = browser.new_page(viewport={"width": 1080, "height": 860})
    page.goto(path.as_uri())
    page.locator(".closed").filter(has=page.get_by_text("layer.1")).click()
    page.mouse.move(0, 0)
    picture = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
picture.quantize(256, Image.Quantize.MAXCOVERAGE).save(Path(__file__).with_name("page.png"), optimize=True)
