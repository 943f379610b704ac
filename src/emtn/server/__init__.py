"""`emtn serve`: a worklist of scans received by HTTP or DICOM. See docs/serve.md."""
