"""Encoding of DICOM files in which text values keep their bytes.

pydicom decodes and re-encodes text whenever the transfer syntax changes, which corrupts names in
character sets that it does not fully support. Here every text value is treated as Latin-1, which
maps each byte to itself, whatever the dataset's SpecificCharacterSet.
"""

import zlib
from pathlib import Path

import pydicom
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.charset import default_encoding
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element, write_file_meta_info

_PREAMBLE = bytes(128) + b"DICM"
_DEFLATE_LEVEL = 4


def encode_file(dataset: Dataset, transfer_syntax: uid.UID) -> bytes:
    """Encode a dataset as a DICOM Part 10 file.

    Args:
        dataset: Text values are raw bytes, or strings of Latin-1 characters.
        transfer_syntax: Implicit, Explicit or Deflated Explicit VR Little Endian.
    """
    body = DicomBytesIO()
    body.is_little_endian, body.is_implicit_VR = True, transfer_syntax.is_implicit_VR
    for tag in sorted(dataset.keys()):
        element = dataset.get_item(tag)
        if element.VR == "SQ" and transfer_syntax.is_implicit_VR:
            element = dataset[tag]  # A raw sequence has explicit VRs inside.
        write_data_element(body, element, default_encoding)
    content = body.getvalue()
    if transfer_syntax.is_deflated:
        content = zlib.compress(content, _DEFLATE_LEVEL, -zlib.MAX_WBITS)
        content += bytes(len(content) % 2)

    file_meta = FileMetaDataset()
    file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
    file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
    file_meta.TransferSyntaxUID = transfer_syntax
    write_file_meta_info(header := DicomBytesIO(), file_meta)
    return b"".join((_PREAMBLE, header.getvalue(), content))


def transcode_file(path: Path, transfer_syntax: uid.UID) -> bytes:
    """Return the explicit-VR file at `path` in another `transfer_syntax` (see `encode_file`)."""
    dataset = pydicom.dcmread(path)
    dataset.set_original_encoding(False, True, default_encoding)
    return encode_file(dataset, transfer_syntax)
