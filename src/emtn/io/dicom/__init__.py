"""DICOM reader: headers, series selection, slice geometry and pixel decoding."""
