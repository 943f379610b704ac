import io
import subprocess
import sys
from base64 import b64encode

import numpy as np
import pytest
from PIL import Image

import emtn
from emtn.core.tissues import GGO


def count_ggo_coloured_pixels(png):
    pixels = np.asarray(Image.open(io.BytesIO(png)).convert("RGB")).astype(int)
    return int((np.abs(pixels - GGO.colour).max(axis=2) < 30).sum())


@pytest.mark.slow
def test_plot_outlines_the_lesions(analysis, chest):
    without_lesions = emtn.analyze(chest, label_maps={"lesions": np.zeros_like(analysis.mask)})
    index = int((analysis.mask == 2).sum(axis=(1, 2)).argmax())
    legend_pixel_count = count_ggo_coloured_pixels(without_lesions.plot(index)._repr_png_())
    assert count_ggo_coloured_pixels(analysis.plot(index)._repr_png_()) > legend_pixel_count + 200


def test_index_selects_the_slice(analysis):
    assert analysis.plot(8).png != analysis.plot(12).png


@pytest.mark.parametrize("index", [-1, 24, 1.5, "3"])
def test_invalid_index_is_rejected(analysis, index):
    with pytest.raises(emtn.InputError, match="from 0 to 23"):
        analysis.plot(index)


def test_result_displays_its_plot(analysis):
    png = analysis.plot().png
    assert analysis._repr_png_() == png and b64encode(png).decode() in analysis._repr_html_()


def test_loaded_result_displays_only_its_summary(analysis, tmp_path):
    analysis.save(tmp_path, write="json,mask")
    loaded = emtn.load(tmp_path)
    assert loaded._repr_png_() is None and "<img" not in loaded._repr_html_()
    with pytest.raises(emtn.InputError, match="a loaded result"):
        loaded.plot()


def test_figure_saves_only_as_png(analysis, tmp_path):
    figure = analysis.plot()
    assert figure.save(tmp_path / "figures/a.png").read_bytes() == figure.png
    with pytest.raises(emtn.InputError, match=r"must end in \.png"):
        figure.save(tmp_path / "scan.nii.gz")


@pytest.mark.slow
def test_plot_does_not_import_matplotlib(series):
    code = "import sys, emtn; sys.modules['matplotlib'] = None; emtn.analyze(sys.argv[1]).plot()"
    subprocess.run([sys.executable, "-c", code, series], check=True)
