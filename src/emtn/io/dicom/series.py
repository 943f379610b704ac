"""Grouping of frames into series, and the test for axial CT in Hounsfield units."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydicom import Dataset, uid

from emtn.core.errors import InputError
from emtn.core.scan import Acquisition
from emtn.io.dicom.headers import DicomFile, Frame, compute_slice_normal
from emtn.io.dicom.pixels import decode_frame, get_modality_lut, get_unsupported_syntax_name
from emtn.io.dicom.tags import get_decoded_text, get_text, get_uint16
from emtn.io.limits import describe_invalid_shape

POSITION_TOLERANCE_MM = 0.01
MIN_GAP_RATIO = 1.9  # a distance of this many times the slice spacing means a missing slice
FOUR_DIMENSIONAL_REASON = (
    "is 4D: it has different images at the same positions (phases, energies or repeats); "
    "export one of them"
)
_GEOMETRY_TOLERANCE = 2e-3
_MIN_AXIAL_COSINE = 0.8  # gantry tilt is at most 30 degrees
_MIN_SLAB_THICKNESS_MM = 6
_MAX_COMPARED_PLANES = 16  # a rotating reformat has as many planes as frames
_MODALITY_NAMES = {"PT": "PET", "CR": "X-ray", "DX": "X-ray", "US": "ultrasound"}
_PROJECTION_PATTERNS = {
    "minimum intensity projection (MinIP)": r"MIN[_ -]?IP|MINIMUM",
    "maximum intensity projection (MIP)": r"(?:THIN|THICK|AX)?MIPS?|MAX[_ -]?IP|MAXIMUM",
}
_SEPARATING_IMAGE_TYPES = ("LOCALIZER", "SCREEN SAVE", "MIP", "MINIP")
# Converters label HU as "US" (unspecified); the scale is then inferred from the values.
_HU_RESCALE_TYPES = re.compile(r"|US|UNSPECIFIED|H\.?U\.?|HOUN.*")


@dataclass(frozen=True, eq=False, repr=False)
class Series:
    """Frames that form one stack of parallel slices.

    Each `*_reason` property is None, or a predicate phrase such as "is a scout image".
    """

    frames: list[Frame]

    @property
    def file(self) -> DicomFile:
        """The file of the first frame."""
        return self.frames[0].file

    @property
    def header(self) -> Dataset:
        """The header of the first frame."""
        return self.file.header

    def get_distinct_values(self, keyword: str) -> list[str]:
        """Return the distinct values of the element `keyword`, in frame order."""
        return list(dict.fromkeys(get_text(frame.file.header, keyword) for frame in self.frames))

    @property
    def acquisition(self) -> Acquisition:
        return Acquisition(
            kernel=self.frames[0].kernel,
            slice_thickness_mm=max(
                filter(None, (frame.slice_thickness_mm for frame in self.frames)), default=None
            ),
            patient_id=get_decoded_text(self.header, "PatientID") or None,
            patient_name=get_decoded_text(self.header, "PatientName").strip("^") or None,
            accession_number=get_decoded_text(self.header, "AccessionNumber") or None,
            study_date=get_text(self.header, "StudyDate") or None,
        )

    @property
    def length_mm(self) -> float:
        """The distance between the outermost slices, or 0 without positions."""
        return 0.0 if self.slice_positions_mm is None else float(np.ptp(self.slice_positions_mm))

    @property
    def is_derived(self) -> bool:
        return self.frames[0].image_type.startswith("DERIVED")

    @cached_property
    def normal(self) -> np.ndarray:
        """The unit slice normal `[3]`, in LPS."""
        return compute_slice_normal(self.frames[0].orientation)

    @cached_property
    def slice_positions_mm(self) -> np.ndarray | None:
        """The position `[frame]` along `normal`, or None if any frame has none."""
        if all(frame.position for frame in self.frames):
            return np.array([frame.position for frame in self.frames]) @ self.normal
        locations = [frame.slice_location for frame in self.frames]
        return None if None in locations else np.array(locations)

    @property
    def unusable_reason(self) -> str | None:
        """Why the series cannot be analysed."""
        return self.not_axial_ct_reason or self.invalid_content_reason or self.unreadable_reason

    @cached_property
    def not_axial_ct_reason(self) -> str | None:
        """Which other type of image the series is."""
        modality = get_text(self.header, "Modality").upper()[:16]
        image_type = self.frames[0].image_type
        has_ct_class = get_text(self.header, "SOPClassUID") == uid.CTImageStorage
        if modality not in ("CT", "") and not (modality == "OT" and has_ct_class):
            return f"is {_MODALITY_NAMES.get(modality, modality)} (modality {modality}), not CT"
        if "LOCALIZER" in image_type:
            return "is a scout image, not an axial CT"
        if get_uint16(self.header, "SamplesPerPixel") > 1 or "SCREEN SAVE" in image_type:
            return "is a screen capture or dose report, not an axial CT"
        if self.normal.any() and abs(self.normal[2]) < _MIN_AXIAL_COSINE:
            return "is a coronal or sagittal reformat, not an axial CT"
        return None

    @cached_property
    def invalid_content_reason(self) -> str | None:
        """Why a CT series is not a stack of slices in HU."""
        if not self.normal.any():
            return "has an invalid ImageOrientationPatient"
        if projection := self._get_projection_name():
            return f"is a {projection}, which distorts lung density; provide the original slices"
        if not _HU_RESCALE_TYPES.fullmatch(rescale_type := self._get_rescale_type()):
            return f"is not in Hounsfield units: its RescaleType is {rescale_type[:16]!r}"
        return None

    @cached_property
    def unreadable_reason(self) -> str | None:
        """Why an axial CT series in HU cannot be read. None for any other series."""
        if self.not_axial_ct_reason or self.invalid_content_reason:
            return None
        if problem := describe_invalid_shape(self.file.shape):
            return problem
        if syntax_name := get_unsupported_syntax_name(self.file):
            return f"is encoded as {syntax_name}, which is not supported; export it uncompressed"
        return FOUR_DIMENSIONAL_REASON if self._is_4d() else None

    def _get_projection_name(self) -> str | None:
        keywords = ["VolumeBasedCalculationTechnique"]
        # A thin original series may have the whole protocol's description: "Chest 1 mm + MIP".
        is_original = self.frames[0].image_type.startswith("ORIGINAL")
        is_slab = (self.frames[0].slice_thickness_mm or 0) >= _MIN_SLAB_THICKNESS_MM
        if is_slab or not is_original:
            keywords += ["SeriesDescription", "DerivationDescription"]
        values = (get_text(self.header, keyword).upper() for keyword in keywords)
        text = " ".join([self.frames[0].image_type, *values])
        for name, pattern in _PROJECTION_PATTERNS.items():
            if re.search(rf"(?<![A-Z])(?:{pattern})(?![A-Z])", text):
                return name
        return None

    def _get_rescale_type(self) -> str:
        if (lut := get_modality_lut(self.frames[0])) is not None:
            return get_text(lut, "ModalityLUTType").upper()
        return get_text(self.frames[0].rescale, "RescaleType").upper()

    def _is_4d(self) -> bool:
        """Return True if at least half of the positions have several different images."""
        if (positions := self.slice_positions_mm) is None:
            return False
        order = np.argsort(positions, kind="stable")
        is_repeat = np.diff(positions[order]) <= POSITION_TOLERANCE_MM
        run_starts = np.flatnonzero(is_repeat & ~np.r_[False, is_repeat[:-1]])
        if 2 * len(run_starts) < len(order) - is_repeat.sum():
            return False
        samples = run_starts[[len(run_starts) // 3, len(run_starts) // 2]]
        try:
            pairs = [[decode_frame(self.frames[i]) for i in order[s : s + 2]] for s in samples]
        except InputError:
            return False  # the damage is reported if the series is selected
        return not all(np.array_equal(first, second) for first, second in pairs)


def group_series(frames: list[Frame]) -> list[Series]:
    """Partition `frames` into series with equal identifiers, orientation and pixel spacing."""
    files = list(dict.fromkeys(frame.file for frame in frames))
    uids = {file: get_text(file.header, "SeriesInstanceUID") for file in files}
    uid_counts = Counter(uids.values())
    study_counts = Counter(file.study for file in files)
    directory_counts = Counter(file.path.parent for file in files)
    unique_uid_counts = Counter(file.path.parent for file in files if uid_counts[uids[file]] == 1)

    def get_series_key(file: DicomFile) -> tuple[object, ...]:
        # Anonymisers blank the UID or generate one per file; the directory then replaces it.
        series_uid, directory = uids[file], file.path.parent
        are_unique_uids_rare = 2 * unique_uid_counts[directory] < directory_counts[directory]
        is_uid_reliable = series_uid and (
            uid_counts[series_uid] > 1 or file.shape[0] > 1 or are_unique_uids_rare
        )
        has_study_uid = is_uid_reliable and study_counts[file.study] > 1
        return (
            series_uid if is_uid_reliable else directory,
            file.study if has_study_uid else (file.patient, file.identity.study_date),
            file.shape[1:],
            get_uint16(file.header, "SamplesPerPixel") > 1,
            *(get_text(file.header, k) for k in ("SeriesNumber", "Modality")),
        )

    keys = {file: get_series_key(file) for file in files}
    groups = defaultdict(list)
    for frame in frames:
        image_types = (term in frame.image_type for term in _SEPARATING_IMAGE_TYPES)
        groups[keys[frame.file], frame.kernel, *image_types].append(frame)
    return [Series(stack) for group in groups.values() for stack in _split_by_plane(group)]


def _split_by_plane(frames: list[Frame]) -> list[list[Frame]]:
    stacks: list[list[Frame]] = []
    for frame in frames:
        for stack in reversed(stacks[-_MAX_COMPARED_PLANES:]):
            if _is_same_plane(stack[0], frame):
                stack.append(frame)
                break
        else:
            stacks.append([frame])
    return stacks


def _is_same_plane(first: Frame, second: Frame) -> bool:
    return are_close(first.orientation, second.orientation) and are_close(
        first.pixel_spacing, second.pixel_spacing
    )


def are_close(first: tuple[float, ...] | None, second: tuple[float, ...] | None) -> bool:
    """Return True if header vectors `first` and `second` are both None, or equal up to rounding."""
    if first is None or second is None or first == second:
        return first == second
    return all(abs(a - b) < _GEOMETRY_TOLERANCE for a, b in zip(first, second, strict=True))
