from functools import cache

import cv2
import numpy as np
import pytest

import emtn
from emtn.core.geometry import ImageGeometry
from emtn.core.scan import Scan
from emtn.io.reader import read_scan


class ReducedScan:
    """A real scan at half resolution and at about 12 mm slice spacing, with its result."""

    def __init__(self, path):
        scan = read_scan(path)
        slice_mm, row_mm, column_mm = scan.grid.axial_spacing
        stride = max(round(12 / slice_mm), 1)
        planes = scan.axial[::stride].clip(-1024)
        self.voxels = np.stack([cv2.resize(plane, None, fx=0.5, fy=0.5) for plane in planes])
        self.affine = np.diag([2 * column_mm, 2 * row_mm, stride * slice_mm, 1])
        self.result = self.analyze_voxels(self.voxels)

    def analyze_voxels(self, voxels, **options):
        """Analyze `voxels` under the unchanged header."""
        voxels = np.ascontiguousarray(voxels, np.int16)
        return emtn.analyze(Scan(voxels, ImageGeometry(voxels.shape, self.affine), True), **options)


@pytest.fixture(scope="session")
def load_reduced_scan(shared_scans):
    return cache(lambda name: ReducedScan(shared_scans / name))
