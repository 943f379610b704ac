import pytest
from builders import write_volume

import emtn


@pytest.fixture
def run_cohort(chest, tmp_path, in_process):
    """Return a function that runs a cohort of the given lines; a.nii and b.nii are scans."""
    write_volume(chest, tmp_path / "a.nii")
    write_volume(chest, tmp_path / "b.nii", chest.voxels + 1)

    def run_batch(*lines, write="json,mask", **options):
        (tmp_path / "c.csv").write_text("\n".join(lines or ("scan", "a.nii", "b.nii")))
        return emtn.batch(tmp_path / "c.csv", tmp_path / "out", write=write, **options)

    return run_batch
