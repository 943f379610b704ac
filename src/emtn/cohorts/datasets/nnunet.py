"""Indexes nnU-Net's imagesTr and labelsTr, and separates tissues from the user's findings."""

import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from emtn.cohorts.cohort import Case
from emtn.cohorts.datasets.index import DatasetIndex
from emtn.cohorts.references import IGNORE_LABEL, parse_labels
from emtn.core.errors import InputError
from emtn.core.partial_labels import MaskValue
from emtn.core.user_findings import describe_user_findings
from emtn.io.errors import prefix_errors
from emtn.io.formats import get_stem
from emtn.io.listing import list_entries
from emtn.io.masks import read_labels
from emtn.io.nifti import encode_nifti

_MASK_VALUES_BY_NAME = {
    "background": MaskValue.BACKGROUND,
    **dict.fromkeys(("lung", "lungs", "leftlung", "rightlung"), MaskValue.LUNG),
    **dict.fromkeys(("ggo", "groundglass", "groundglassopacity"), MaskValue.GGO),
    "consolidation": MaskValue.CONSOLIDATION,
    **dict.fromkeys(("lesion", "infection"), MaskValue.ANY_LESION),
    "nolesion": MaskValue.NO_LESION,
}
_HINT = "give --labels like 1=lung,2=ggo,3=consolidation,4=honeycombing"


def index_nnunet(root: Path, labels: str | None, mask_directory: Path) -> DatasetIndex:
    """Index every training image that has a label file.

    Tissue labels are converted to a `mask`. Any other name is a finding of the user's own.

    Args:
        root: The directory that contains imagesTr and labelsTr.
        labels: The meaning of each label value, such as `1=lung,2=ggo`. Default: dataset.json's.
        mask_directory: Where the caller will write the converted masks.

    Raises:
        InputError: If a label value has no name, or a label file is unreadable.
    """
    pairs = parse_labels(labels) if labels else _read_dataset_labels(root)
    mapping = _map_tissue_labels(pairs)
    has_tissues = any(value and label != MaskValue.UNKNOWN for value, label in mapping.items())
    present_values: set[int] = set()
    index = DatasetIndex("nnU-Net")
    label_directory = root / "labelsTr"
    label_entries = list_entries(label_directory) if label_directory.is_dir() else []
    label_files = {get_stem(path): path for path in label_entries}
    for image in list_entries(root / "imagesTr"):
        name = get_stem(image)
        name = name if name in label_files else name.removesuffix("_0000")
        if name not in label_files:
            index.dropped.append((image, "no label file, or not channel 0000"))
            continue
        case = Case(str(image), image, name, source=root.resolve().name)
        with prefix_errors(f"{label_files[name]}: "):
            values, geometry = read_labels(label_files[name])
            file_values = set(np.unique(values).tolist())
            if unmapped_values := file_values - mapping.keys():
                raise InputError(f"it has the unmapped value {min(unmapped_values):g}; {_HINT}")
        present_values |= file_values
        if has_tissues:
            mask = np.zeros(values.shape, np.uint8)
            for value in file_values:
                mask[values == value] = mapping[value]
            case = replace(case, mask=mask_directory / f"{name}.nii.gz")
            index.masks[f"{name}.nii.gz"] = encode_nifti(mask, geometry)
        index.cases.append(replace(case, finding_mask=label_files[name]))

    # A name that marks no voxel of the data set cannot be learned.
    pairs = [(value, name) for value, name in pairs if value and _get_tissue(name) is None]
    present_names = {name for value, name in pairs if value in present_values}
    pairs = [(value, name) for value, name in pairs if name in present_names]
    index.findings = describe_user_findings(name for _, name in pairs if name != IGNORE_LABEL)
    text = ",".join(f"{value}={name}" for value, name in pairs)
    index.cases = [
        replace(case, finding_labels=text) if index.findings else replace(case, finding_mask=None)
        for case in index.cases
    ]
    return index


def _read_dataset_labels(root: Path) -> list[tuple[int, str]]:
    """Return the (label value, name) pairs of dataset.json."""
    if not (root / "dataset.json").exists():
        raise InputError(f"the meaning of the label values is unknown; {_HINT}")
    try:
        items = json.loads((root / "dataset.json").read_bytes())["labels"].items()
    except ValueError, KeyError, AttributeError, TypeError:
        raise InputError(f"dataset.json has no valid 'labels' object; {_HINT}") from None
    pairs = []
    for key, item in items:
        # nnU-Net version 1 maps values to names; version 2 maps names to one value or several.
        is_version_1 = key.isdigit() and isinstance(item, str)
        name, values = (item, key) if is_version_1 else (key, item)
        for value in values if isinstance(values, list) else [values]:
            with prefix_errors("dataset.json: "):
                if len(parsed := parse_labels(f"{value}={name}")) > 1:
                    raise InputError(f"label name {name!r} has a comma before an equals sign")
            pairs += parsed
    return pairs


def _get_tissue(name: str) -> MaskValue | None:
    return _MASK_VALUES_BY_NAME.get(re.sub(r"[\W_]", "", name.lower()))


def _map_tissue_labels(pairs: list[tuple[int, str]]) -> dict[int, MaskValue]:
    """Return the tissue of each label value, which is unknown under a finding."""
    mapping = {value: MaskValue.UNKNOWN for value, _ in pairs} | {0: MaskValue.BACKGROUND}
    # Where regions overlap, the one with the fewest values is the most specific.
    sizes = Counter(name for _, name in pairs)
    for value, name in sorted(pairs, key=lambda pair: -sizes[pair[1]]):
        if (tissue := _get_tissue(name)) is not None:
            mapping[value] = tissue
    if MaskValue.LUNG in mapping.values():
        return mapping
    # Only lesions are labelled, so the background includes healthy lung.
    return {
        value: MaskValue.NO_LESION if tissue is MaskValue.BACKGROUND else tissue
        for value, tissue in mapping.items()
    }
