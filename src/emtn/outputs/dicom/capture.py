"""sc.dcm: the overview figure as a Secondary Capture image."""

from pydicom import Dataset

from emtn.outputs.dicom.origin import DerivedObjectContext
from emtn.outputs.overview import draw_overview


def build_secondary_capture(context: DerivedObjectContext) -> Dataset:
    """Return the overview figure of `context.result` as an uncompressed 8-bit RGB image."""
    image = draw_overview(context.result)
    return context.create_object(
        "sc",
        **context.get_timestamp("Content"),
        ImageType=["DERIVED", "SECONDARY"],
        ConversionType="WSD",
        BodyPartExamined="CHEST",
        PatientOrientation="",
        ImageComments=context.headline,
        BurnedInAnnotation="NO",  # This attribute concerns only text that identifies the patient.
        SamplesPerPixel=3,
        PhotometricInterpretation="RGB",
        PlanarConfiguration=0,
        Rows=image.height,
        Columns=image.width,
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        PixelRepresentation=0,
        PixelData=image.tobytes(),
    )
