"""Compares emtn's int8 weight rounding with ONNX Runtime's own, against the float graph.

    python benchmarks/quantization.py RUN MODEL COHORT.csv FOLD

MODEL is exported from RUN. The error is that of each scan's lesion percentage, on up to four slabs.
"""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime

from emtn import InputError
from emtn.cohorts.cohort import read_cohort
from emtn.core.logits import LOGIT_ZERO
from emtn.inference.model_bundle import INT8_SLICES_GRAPH, SLICES_GRAPH
from emtn.inference.predictor import load_model
from emtn.io.reader import read_scan
from emtn.training.export import quantization
from emtn.training.run import Run

SLABS_PER_SCAN, SCAN_STRIDE = 4, 3

run, model_directory, cohort = map(Path, sys.argv[1:4])
graphs = {
    "float": (model_directory / SLICES_GRAPH).read_bytes(),
    "emtn": (model_directory / INT8_SLICES_GRAPH).read_bytes(),
}
with patch.object(quantization, "_round_weights"):
    sample = np.load(Run(run).sample_file)
    graphs["ONNX Runtime, with bias correction"] = quantization.quantize_graph(
        graphs["float"], sample
    )
    with patch.object(quantization, "_correct_boundary_bias"):
        graphs["ONNX Runtime"] = quantization.quantize_graph(graphs["float"], sample)
sessions = {name: onnxruntime.InferenceSession(graph) for name, graph in graphs.items()}

model, percentages = load_model(model_directory), []
cases = [case for case in read_cohort(cohort) if case.fold == int(sys.argv[4]) and case.diagnosis]
for case in cases[::SCAN_STRIDE]:
    scan = read_scan(case.scan)
    try:
        prediction = model.predict(scan, explain=False)
    except InputError:
        continue
    bag = prediction.attention.bag
    images = prediction.transform.extract_slabs(scan, bag[:: -(-len(bag) // SLABS_PER_SCAN)])
    masks = [
        session.run(["logits"], {"images": images})[0] >= LOGIT_ZERO
        for session in sessions.values()
    ]
    percentages.append([100 * mask[:, 1][mask[:, 0]].mean() for mask in masks])

errors = np.abs(np.array(percentages).T - np.array(percentages)[:, 0])
print(f"| Rounding, {len(percentages)} scans | Mean error, points | Largest |\n|---|--:|--:|")
for name, values in list(zip(graphs, errors, strict=True))[1:]:
    print(f"| {name} | {values.mean():.2f} | {values.max():.2f} |")
