"""2D rendering: windowing, overlays, heatmaps and JPEG encoding."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from emtn.outputs.layers import Layer

_AERATED_LUNG_HU = -850
_DEFAULT_JPEG_QUALITY = 85
# A heatmap's opacity is linear in its value, and clipped.
_HEATMAP_OPACITY_SLOPE, _HEATMAP_OPACITY_INTERCEPT, _MAX_HEATMAP_OPACITY = 1.2, -0.15, 0.65


class Window(NamedTuple):
    """A CT display window, with `width` and `level` in HU."""

    name: str
    width: float
    level: float


LUNG_WINDOW = Window("Lung", 1500, -600)
SOFT_TISSUE_WINDOW = Window("Soft tissue", 400, 40)


def apply_window(hu: np.ndarray, window: Window = LUNG_WINDOW) -> np.ndarray:
    """Map the 2D array `hu` to uint8 gray levels, linearly within `window` and clipped outside."""
    gain = 255 / window.width
    return cv2.addWeighted(hu, gain, hu, 0, 127.5 - window.level * gain, dtype=cv2.CV_8U)


def compute_image_size(extent: Sequence[float] | np.ndarray, max_side: int) -> tuple[int, int]:
    """Return the (width, height) in pixels of an image with square pixels.

    Args:
        extent: The (height, width) to cover, in any unit.
        max_side: The length of the longer side, in pixels.
    """
    height, width = (max(1, round(max_side * length / max(extent))) for length in extent)
    return width, height


def resize_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize `image` to `size`, as (width, height), by linear interpolation."""
    return cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)


def resize_labels(labels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize `labels` to `size`, as (width, height), by nearest-neighbor interpolation."""
    return cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT)


def find_contours(mask: np.ndarray) -> Sequence[np.ndarray]:
    """Return all contours of a 2D boolean `mask`, holes included, as (x, y) `[point, 1, 2]`."""
    binary = np.ascontiguousarray(mask).view(np.uint8)
    return cv2.findContours(binary, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]


def draw_layers(
    gray: np.ndarray, labels: np.ndarray, layers: Iterable[Layer], line_width: int = 1
) -> np.ndarray:
    """Fill and outline each layer in its color.

    Args:
        gray: uint8 image, `[row, column]`.
        labels: Packed labels of the same shape. A slice of the mask holds the tissue layers.
        layers: In drawing order.
        line_width: In pixels.

    Returns:
        uint8 RGB, `[row, column, 3]`.
    """
    image = cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB)
    for layer in layers:
        mask, color, opacity = layer.select_voxels(labels), layer.segment.colour, layer.fill_opacity
        contours = find_contours(mask)
        if contours and opacity:
            colormap = np.arange(256)[:, None] * (1 - opacity) + np.multiply(color, opacity)
            filled = cv2.applyColorMap(gray, colormap.round().astype(np.uint8)[:, None])
            cv2.copyTo(filled, mask.view(np.uint8), image)
        cv2.drawContours(image, contours, -1, color, line_width)
    return image


def blend_heatmap(gray: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """Blend a heatmap over an image. Low values are transparent.

    Args:
        gray: uint8 image, `[row, column]`.
        heatmap: float32 from 0 to 1, same shape.

    Returns:
        uint8 RGB, `[row, column, 3]`.
    """
    bgr = cv2.applyColorMap(cv2.convertScaleAbs(heatmap, alpha=255), cv2.COLORMAP_INFERNO)
    foreground = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
    background = cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB)
    opacity = _HEATMAP_OPACITY_SLOPE * heatmap + _HEATMAP_OPACITY_INTERCEPT
    opacity = opacity.clip(0, _MAX_HEATMAP_OPACITY)
    return cv2.blendLinear(foreground, background, opacity, 1 - opacity)


def draw_heatmap_colorbar(size: tuple[int, int]) -> np.ndarray:
    """Return an RGB bar of (width, height) `size`: 0 (left) to 1 (right) over aerated lung."""
    ramp = np.tile(np.linspace(0, 1, size[0], dtype=np.float32), (size[1], 1))
    return blend_heatmap(apply_window(np.full(ramp.shape, _AERATED_LUNG_HU, np.int16)), ramp)


def encode_jpeg(image: np.ndarray, quality: int = _DEFAULT_JPEG_QUALITY) -> bytes:
    """Encode a gray or RGB uint8 `image`, without chroma subsampling, which blurs outlines.

    `quality` is the JPEG quality, from 0 to 100.
    """
    if image.ndim == 3:
        image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    options = [
        *(cv2.IMWRITE_JPEG_QUALITY, quality),
        *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444),
    ]
    return cv2.imencode(".jpg", image, options)[1].tobytes()


def encode_jpeg_url(image: np.ndarray, quality: int = _DEFAULT_JPEG_QUALITY) -> str:
    """Return `encode_jpeg(image, quality)` as a base64 data URL."""
    return "data:image/jpeg;base64," + b64encode(encode_jpeg(image, quality)).decode()
