"""Writers for a result: JSON, label maps, the HTML report, figures and DICOM objects."""
