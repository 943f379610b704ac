"""Entry point of the DICOM writers, which share UIDs and reference each other."""

from collections.abc import Callable, Sequence

from pydicom import Dataset, uid

from emtn.core.notices import Notice
from emtn.measurements.result import Result
from emtn.outputs.dicom.capture import build_secondary_capture
from emtn.outputs.dicom.encoding import encode_file
from emtn.outputs.dicom.measurements import build_measurement_report
from emtn.outputs.dicom.origin import DerivedObjectContext
from emtn.outputs.dicom.segmentation import build_segmentation, check_empty_segments
from emtn.outputs.dicom.structure_set import build_structure_set
from emtn.outputs.structures import list_structures

# Deflate makes a SEG about 50 times smaller, but a few programs cannot read it.
MAX_UNCOMPRESSED_SEG_BYTES = 10_000_000


def render_dicom_files(
    result: Result, names: Sequence[str], uid_seed: str | None = None
) -> tuple[dict[str, bytes], tuple[Notice, ...]]:
    """Encode DICOM objects for a result.

    Args:
        result: Result of a DICOM scan, with its analysis context.
        names: Writer names: any of "seg", "sr", "rtstruct" and "sc".
        uid_seed: The same seed and result give the same UIDs. If None, the UIDs are random.

    Returns:
        The file contents by writer name, and notices about the source and the segments.

    Example:
        files, notices = render_dicom_files(result, ["seg", "sr"], uid_seed=job_id)
    """
    context = DerivedObjectContext.from_result(result, uid_seed)
    structures = list_structures(result) if set(names) - {"sc"} else []
    builders: dict[str, Callable[[], Dataset]] = {
        "seg": lambda: build_segmentation(context, structures),
        "sr": lambda: build_measurement_report(context, structures, with_seg="seg" in names),
        "rtstruct": lambda: build_structure_set(context, structures),
        "sc": lambda: build_secondary_capture(context),
    }
    segment_notices = check_empty_segments(structures) if "seg" in names else ()
    files = {name: _encode_object(builders[name]()) for name in names}
    return files, (*context.source.notices, *segment_notices)


def _encode_object(dataset: Dataset) -> bytes:
    if dataset.Modality == "RTSTRUCT":  # Explicit VR limits ContourData to 64 kB.
        return encode_file(dataset, uid.ImplicitVRLittleEndian)
    if dataset.Modality == "SEG" and len(dataset.PixelData) > MAX_UNCOMPRESSED_SEG_BYTES:
        return encode_file(dataset, uid.DeflatedExplicitVRLittleEndian)
    return encode_file(dataset, uid.ExplicitVRLittleEndian)
