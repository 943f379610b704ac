"""The sensitivity and the false-positive rate of the quality flags.

    python benchmarks/quality_flags.py ../shared/data [SOURCE ...]

Each good mask is checked as it is and after each corruption of tests/mask_corruptions.py. A
corruption counts as caught if it raises a flag that the good mask did not. The measurements
are not repeated for it, so the flags that read them (volume, mean density, fissures) cannot fire.
"""

import sys
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

import emtn
from emtn.cohorts.cohort import read_cohort
from emtn.core.findings import EFFUSION
from emtn.core.label_map import LabelMap
from emtn.core.partial_labels import MaskValue
from emtn.core.tissues import TISSUES
from emtn.io.masks import read_mask
from emtn.measurements.coarse_grid import CoarseGrid
from emtn.measurements.quality.flags import compute_qc_flags
from emtn.measurements.regions import Regions

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from mask_corruptions import CORRUPTIONS, MIN_VOLUME_SLICE_COUNT, draw_disc, measure_as_predicted

REFERENCE_SOURCES = ("medseg-volumes", "medseg-slices")
DEFAULT_SOURCES = (
    "medseg-volumes",
    "effusion",
    "luna-clear",
    "cc-ccii-full",
    "scans",
)
MAX_PREDICTED_SCANS_PER_SOURCE = 10
# These flags describe the scan or the classifier, so they do not count for or against a mask.
IGNORED_CODES = {"diagnosis_conflict", "orientation_contradicted", "orientation_uncertain"}


def list_scans(data_directory, sources):
    """Yield each scan's path, its reference mask or None, and whether it is held out."""
    names = ("cohort.csv", "other-findings.csv")
    cases = [case for name in names for case in read_cohort(data_directory / name)]
    for source in sources:
        limit = None if source in REFERENCE_SOURCES else MAX_PREDICTED_SCANS_PER_SOURCE
        for case in [case for case in cases if case.source == source][:limit]:
            yield case.scan, case.mask if source in REFERENCE_SOURCES else None, False
    for path in sorted((data_directory / "scans").iterdir()) if "scans" in sources else ():
        if path.suffix != ".csv" and "right-lung" not in path.name:  # those lack a lung
            yield path, None, True


def check_mask(result, labels):
    """Return the flags of `result` with the axial `labels` as its mask."""
    context, grid = result.context, result.label_map.grid
    transform = context.prediction.transform
    mask = LabelMap(np.zeros(grid.shape, np.uint8), grid, TISSUES)
    mask.axial[...] = labels
    coarse_grid = CoarseGrid.from_mask(mask, transform.slice_pixel_mm2)
    context = replace(
        context,
        mask=mask,
        slice_pixel_counts=np.count_nonzero(labels, axis=(1, 2))[:, None],
        regions=Regions.from_sides(coarse_grid, transform.midline, has_orientation=True),
    )
    return compute_qc_flags(replace(result, context=context))


def add_detached_effusion(result, rng):
    """Return the flags after labelling a 40 mm disc at a random position outside the lung."""
    grid, transform = result.label_map.grid, result.context.prediction.transform
    lung, box = result.label_map.axial > 0, transform.body_box
    slices = np.flatnonzero(lung.any(axis=(1, 2)))
    selected = slices[len(slices) // 4 : len(slices) // 2 + 1]
    pixel_mm, footprint = transform.slice_pixel_mm2**0.5, lung[selected].any(axis=0)
    for _ in range(100):
        centre = rng.uniform(box.top, box.bottom), rng.uniform(box.left, box.right)
        if not (draw_disc(footprint.shape, *centre, 40 / pixel_mm) & footprint).any():
            array = np.zeros(grid.shape, np.uint8)
            grid.to_axial(array)[selected] = draw_disc(footprint.shape, *centre, 20 / pixel_mm)
            maps = result.label_maps | {"effusion": LabelMap(array, grid, (EFFUSION.segment,))}
            return compute_qc_flags(replace(result, label_maps=maps))
    return None


def get_codes(qc_flags):
    return {flag.code for flag in qc_flags} - IGNORED_CODES


def main(data_directory, sources):
    rng = np.random.default_rng(0)
    flagged, caught, false_codes = defaultdict(list), defaultdict(list), Counter()
    for path, mask_path, is_held_out in list_scans(data_directory, sources):
        result = emtn.analyze(path)
        context = result.context
        labels, group = context.mask.axial, "held-out scans" if is_held_out else "predicted masks"
        if mask_path:
            labels = context.scan.grid.to_axial(read_mask(mask_path, context.scan, partial=True))
            labels = np.where(labels == MaskValue.ANY_LESION, MaskValue.GGO, labels).astype(
                np.uint8
            )
            is_volume = len(labels) >= MIN_VOLUME_SLICE_COUNT
            group = "reference volumes" if is_volume else "reference slices"
            result = measure_as_predicted(context, labels)
        codes = get_codes(result.qc_flags)
        flagged[group].append(bool(codes))
        false_codes.update(codes)

        outcomes = {}
        pixel_mm = context.prediction.transform.slice_pixel_mm2**0.5
        for corrupt in CORRUPTIONS:
            corrupted = corrupt(labels, pixel_mm, rng)
            if corrupted is not None and corrupted.any() and (corrupted != labels).any():
                outcomes[corrupt.__name__] = bool(get_codes(check_mask(result, corrupted)) - codes)
        if (qc_flags := add_detached_effusion(result, rng)) is not None:
            outcomes["add_detached_effusion"] = bool(get_codes(qc_flags) - codes)
        for name, is_caught in outcomes.items():
            for key in (name, group, "all"):
                caught[key].append(is_caught)
        flagged["all"].append(bool(codes))
        missed = [name for name, is_caught in outcomes.items() if not is_caught]
        print(f"{path.relative_to(data_directory)}: {sorted(codes)}, missed {missed}", flush=True)

    for title, groups in (("Good masks flagged", flagged), ("Corrupted masks caught", caught)):
        print(f"\n{title}")
        for name, values in sorted(groups.items()):
            print(f"  {name:24} {sum(values):4} of {len(values):4}  {np.mean(values):6.1%}")
    print(f"\nFlags on good masks: {dict(false_codes)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or DEFAULT_SOURCES)
