"""Remakes docs/demo.png from the synthetic demo. It needs the dev extra and Chromium.

python benchmarks/demo_image.py

The image in the manual was made with the font Inter installed.
"""

import sys
import tempfile
from io import BytesIO
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from browsers import launch_browser  # noqa: E402
from builders import run_emtn  # noqa: E402

with tempfile.TemporaryDirectory() as directory, launch_browser("chromium") as browser:
    run_emtn("demo", "-o", directory, check=True)
    browser.open(Path(directory) / "report.html", 1200, 1600)
    browser.evaluate("document.querySelector('.views').style.height = '480px'")
    browser.wait_for_redraw()
    screen = Image.open(BytesIO(browser.driver.get_screenshot_as_png())).convert("RGB")
    size = (
        browser.evaluate("document.documentElement.clientWidth"),
        browser.get_bounding_box("#regions")["bottom"],
    )
screen.crop((0, 0, size[0], round(size[1]) + 10)).save(ROOT / "docs" / "demo.png", optimize=True)
