"""Directions around a voxel of an isotropic grid, for tests of tubular shape."""

from itertools import product

import numpy as np

_NEIGHBOURS = np.array([offset for offset in product((-1, 0, 1), repeat=3) if any(offset)])

FACE_NEIGHBOURS = _NEIGHBOURS[np.abs(_NEIGHBOURS).sum(axis=1) == 1]  # [6, 3]
DIRECTIONS = _NEIGHBOURS / np.linalg.norm(_NEIGHBOURS, axis=1)[:, None]  # [26, 3] unit vectors
# [13, 8]: for each tube axis, the indices of the directions that are closest to perpendicular.
RINGS = np.abs(DIRECTIONS[:13] @ DIRECTIONS.T).round(6).argsort(axis=1, kind="stable")[:, :8]
