"""Simulates a scan at another inspiration level and posture, with a known displacement field."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

_NODE_COUNT = 40  # along each axis of the grid on which the field is evaluated


class BreathingDeformation:
    """A seeded map from points of the new scan to the original, in mm `[axis, ...]`, axial.

    At a `depth` of 1 the lungs lose about 30% of their volume, mostly at the diaphragm.
    """

    def __init__(self, lung, spacing, seed, depth=0.5):
        rng = np.random.default_rng(seed)
        self.spacing = np.reshape(spacing, (3, 1)).astype(float)
        points = np.array(np.nonzero(lung)) * self.spacing
        self.corner, self.size = points.min(axis=1)[:, None], np.ptp(points, axis=1)[:, None]
        self.depth, self.side_scales = depth, rng.uniform(0.7, 1.3, 2)
        self.rotation = Rotation.from_rotvec(rng.uniform(-4, 4, 3), degrees=True).as_matrix()
        self.translation = rng.uniform(-6, 6, (3, 1))
        # Sinusoids of 2.5 mm RMS along each axis, with wavelengths from 100 to 250 mm.
        directions = rng.standard_normal((12, 3))
        directions /= np.linalg.norm(directions, axis=1)[:, None]
        self.wave_vectors = directions / rng.uniform(16, 40, (12, 1))
        self.phases, self.amplitudes = rng.uniform(0, 7, (12, 1)), rng.standard_normal((3, 12))

    def __call__(self, points_mm):
        points = points_mm.reshape(3, -1) - self.translation
        superior, posterior, left = normalized = (points - self.corner) / self.size
        side_scale = np.interp(left, (0.3, 0.7), self.side_scales)
        compression = [
            -0.36 * side_scale * (0.6 + 0.6 * posterior) * (1 - superior).clip(0, 1.2) ** 1.5,
            -0.09 * (1 - posterior),
            0.05 * (left - 0.5),
        ]
        centred = (normalized - 0.5 + self.depth * np.array(compression)) * self.size
        sinusoids = self.amplitudes @ np.sin(self.wave_vectors @ points + self.phases)
        targets = self.rotation @ centred + self.corner + self.size / 2 + sinusoids
        return targets.reshape(points_mm.shape)

    def warp_volumes(self, *volumes):
        """Resample uint8 labels by nearest neighbour, and other volumes linearly."""
        shape = volumes[0].shape
        axes = zip(shape, self.spacing, strict=True)
        nodes = [np.linspace(0, size - 1, _NODE_COUNT) * mm for size, mm in axes]
        field = self(np.array(np.meshgrid(*nodes, indexing="ij"))) / self.spacing[..., None, None]
        for axis, size in enumerate(shape, 1):
            samples = np.linspace(0, _NODE_COUNT - 1, size)
            weights = [np.interp(samples, range(_NODE_COUNT), row) for row in np.eye(_NODE_COUNT)]
            upsampled = np.tensordot(np.float32(field), np.float32(weights), (axis, 0))
            field = np.moveaxis(upsampled, -1, axis)
        return [
            ndimage.map_coordinates(
                volume, field, order=int(volume.dtype != np.uint8), mode="nearest"
            )
            for volume in volumes
        ]
