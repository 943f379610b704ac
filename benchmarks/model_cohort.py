"""Joins the shared tables into the bundled model's cohort: model_cohort.py DATA OUT.csv [SOURCE...]

The named sources are excluded.
"""

import csv
import sys
from pathlib import Path

data, output, excluded_sources = Path(sys.argv[1]).resolve(), Path(sys.argv[2]), sys.argv[3:]
columns = ["patient", "scan", "mask", "diagnosis", "finding", "source", "fold", "extent"]
with output.open("w", newline="") as file:
    writer = csv.DictWriter(file, columns)
    writer.writeheader()
    for table in ("cohort.csv", "other-findings.csv"):
        for row in csv.DictReader((data / table).read_text().splitlines()):
            source = row.get("source") or row["finding"]
            row["extent"] = "per-covid/extent.csv" if source == "per-covid" else ""
            paths = {name: data / row[name] for name in ("scan", "mask", "extent") if row[name]}
            if source not in excluded_sources:
                writer.writerow(row | paths | {"source": source})
