"""The in-memory scan that every reader returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from emtn.core.errors import InputError
from emtn.core.files import compute_digest
from emtn.core.geometry import ImageGeometry
from emtn.core.notices import Notice

_FINGERPRINT_STRIDE = 8  # pixels; stored fingerprints depend on it


@dataclass(frozen=True)
class Acquisition:
    """Attributes from a DICOM header. Each is None if absent, and for other formats.

    The last four fields identify the patient. They are only compared in memory, and must never
    be written or displayed.
    """

    kernel: str | None = None
    slice_thickness_mm: float | None = None
    patient_id: str | None = field(default=None, repr=False)
    patient_name: str | None = field(default=None, repr=False)  # DICOM PN: Family^Given
    accession_number: str | None = field(default=None, repr=False)
    study_date: str | None = field(default=None, repr=False)  # YYYYMMDD


class SourceSeries(Protocol):
    """The DICOM series that a scan was read from. `emtn.io.dicom` implements it."""

    @property
    def frames(self) -> Sequence[Any]:
        """The source frame of each k."""

    @property
    def header(self) -> Any:
        """The pydicom dataset of the first frame."""

    @property
    def slice_positions_mm(self) -> np.ndarray | None:
        """The position of each frame along the slice normal, if known."""

    def get_distinct_values(self, keyword: str) -> list[str]:
        """Return the distinct values of the DICOM attribute `keyword` across the series."""


@dataclass(frozen=True, eq=False)
class Scan:
    """A CT volume with its geometry and provenance.

    Attributes:
        voxels: Array `[k, j, i]`, in the input's voxel order.
        grid: The geometry of `voxels`.
        in_hu: Whether `voxels` are Hounsfield units. Otherwise they are uint8 in an unknown window.
        name: The name shown in outputs.
        path: The input file or directory, if any.
        slice_names: The file name of each k, for input with one file per slice.
        notices: Warnings raised while reading.
        series: The source series, for DICOM input.
        is_synthetic: Whether this is the generated phantom.
        series_choice: Which series was selected and why, if the input had several.
        acquisition: Attributes from the DICOM header.
    """

    voxels: np.ndarray
    grid: ImageGeometry
    in_hu: bool
    name: str = "array"
    path: Path | None = None
    slice_names: tuple[str, ...] = ()
    notices: tuple[Notice, ...] = ()
    series: SourceSeries | None = field(default=None, repr=False)
    is_synthetic: bool = False
    series_choice: str | None = None
    acquisition: Acquisition = Acquisition()

    def with_spacing(self, spacing: Sequence[float] | None) -> Scan:
        """Return the scan with `spacing` applied, unless it has a plausible spacing already.

        Args:
            spacing: Millimetres (x, y, z), or None to only validate the scan's spacing.

        Raises:
            InputError: If the resulting spacing is implausible for CT.
        """
        scan = self
        if spacing is not None:
            grid = self.grid.with_spacing(tuple(spacing))
            has_header_spacing = self.grid.has_spacing and not self.grid.has_default_spacing
            if has_header_spacing and not self.grid.spacing_problem:
                message = f"The given spacing was ignored: the scan has {self.grid.spacing_text}."
                return self.with_notices(Notice("spacing_ignored", message))
            scan = replace(self, grid=grid)
        if problem := scan.grid.spacing_problem:
            raise InputError(
                f"the spacing of {scan.grid.spacing_text} is implausible: it {problem}; check its "
                "units, or pass the correct millimetres with --spacing"
            )
        return scan

    def with_notices(self, *notices: Notice) -> Scan:
        """Return the scan with `notices` appended."""
        return replace(self, notices=self.notices + notices)

    @property
    def axial(self) -> np.ndarray:
        """The axial view `[slice, row, column]` of `voxels`."""
        return self.grid.to_axial(self.voxels)

    @property
    def fingerprint(self) -> str:
        """A digest of subsampled voxels. It detects duplicates and contains no identifier."""
        return compute_digest(self.axial[:, ::_FINGERPRINT_STRIDE, ::_FINGERPRINT_STRIDE].tobytes())
