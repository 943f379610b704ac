from dataclasses import replace

import pytest

from emtn.phantom import generate_chest_phantom


@pytest.fixture(scope="session")
def small_chest():
    """A 64 x 64 x 16 phantom, for tests that do not run the model."""
    scan = generate_chest_phantom(size=64, slice_count=16)[0]
    return replace(scan, voxels=scan.voxels.clip(-1024))
