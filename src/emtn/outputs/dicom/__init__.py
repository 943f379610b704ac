"""DICOM objects for the source study: SEG, SR, RTSTRUCT and Secondary Capture.

SEG and SR do not use highdicom: it is several times slower, needs several times the memory and
propagates invalid source UIDs (see benchmarks/dicom_outputs.py).
"""
