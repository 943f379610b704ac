"""ROC curves, the confusion matrix and Bland-Altman plots, encoded as PNG."""

import io
import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from emtn.core.diagnosis_classes import DIAGNOSIS_CLASSES
from emtn.evaluation.classification import CLASS_PAIRS, compute_pair_scores, compute_roc_curve
from emtn.evaluation.patients import PatientEvaluation, stack_diagnoses
from emtn.evaluation.segmentation import REGIONS

_MAX_COLUMN_COUNT = 3
_PANEL_WIDTH_INCHES, _PANEL_HEIGHT_INCHES = 4.6, 4.2
_Z_95 = 1.96


def plot_roc_curves(groups: Mapping[str, Sequence[PatientEvaluation]]) -> bytes:
    """Plot one panel per class pair and one ROC curve per group (paper, figure 6).

    Args:
        groups: Patients by legend label.

    Returns:
        The PNG file's content.
    """
    figure = _create_figure(len(CLASS_PAIRS))
    for axes, pair in zip(figure.axes, CLASS_PAIRS, strict=True):
        title = " versus ".join(DIAGNOSIS_CLASSES[index].display_name for index in pair)
        axes.set(title=title, xlabel="False positive rate", ylabel="True positive rate")
        axes.plot([0, 1], [0, 1], ":", color="grey")
        for name, patients in groups.items():
            is_positive, scores = compute_pair_scores(*stack_diagnoses(patients), pair)
            if is_positive.any() and not is_positive.all():
                (fpr,), (tpr,) = compute_roc_curve(is_positive, scores, np.ones((1, len(scores))))
                label = f"{name} (AUC {np.trapezoid(tpr, fpr):.3f})"
                axes.plot(fpr, tpr, label=label.replace("$", r"\$"))  # "$" starts mathtext
                axes.legend(loc="lower right", fontsize="small")
    return _encode_png(figure)


def plot_confusion_matrix(counts: list[list[int]]) -> bytes:
    """Plot a confusion matrix, shaded by row-normalized counts.

    Args:
        counts: `[reference class][predicted class]`, with a last column for rejections.

    Returns:
        The PNG file's content.
    """
    figure = Figure(figsize=(6.4, _PANEL_HEIGHT_INCHES))
    axes = figure.add_axes((0.25, 0.17, 0.73, 0.74))
    fractions = counts / np.maximum(np.sum(counts, axis=1, keepdims=True), 1)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    row_labels = [label.display_name for label in DIAGNOSIS_CLASSES]
    column_labels = [*(label.replace(" ", "\n") for label in row_labels), "Rejected"]
    axes.set_xticks(range(len(column_labels)), column_labels)
    axes.set_yticks(range(len(row_labels)), row_labels)
    axes.set(xlabel="Most likely class", ylabel="Reference", title="Patients")
    for (row, column), count in np.ndenumerate(counts):
        color = "white" if fractions[row, column] > 0.5 else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=color)
    return _encode_png(figure)


def plot_bland_altman(patients: Sequence[PatientEvaluation]) -> bytes | None:
    """Plot one panel for the infection rate and one for each volume that has references.

    Args:
        patients: Rejected scans are excluded.

    Returns:
        The PNG file's content, or None if no scan has a usable reference mask.
    """
    comparisons = [
        scan.mask_comparison
        for patient in patients
        for scan in patient.scans
        if scan.mask_comparison and scan.lesion_summary
    ]
    panels = {"Infection rate, %": [c.rates_percent for c in comparisons if c.rates_percent]}
    for key, region in REGIONS.items():
        overlaps = [c.overlaps[key] for c in comparisons if c.in_ml and key in c.overlaps]
        panels[f"{region.name}, mL"] = [(o.predicted, o.reference) for o in overlaps]
    panels = {title: pairs for title, pairs in panels.items() if pairs}
    if not panels:
        return None
    figure = _create_figure(len(panels))
    for axes, (title, pairs) in zip(figure.axes, panels.items(), strict=True):
        predicted, reference = np.transpose(pairs)
        errors = predicted - reference
        bias = errors.mean()
        axes.plot((predicted + reference) / 2, errors, ".", alpha=0.7)
        axes.set(title=f"{title} ({len(errors)} scans)", xlabel="Mean of emtn and the reference")
        axes.set_ylabel("emtn minus the reference")
        axes.axhline(bias, color="black", label=f"Bias {bias:.1f}")
        if len(errors) > 1:
            low, high = bias + np.array([-_Z_95, _Z_95]) * errors.std(ddof=1)
            axes.axhline(low, color="grey", ls="--", label=f"95% limits {low:.1f} to {high:.1f}")
            axes.axhline(high, color="grey", ls="--")
        axes.legend(fontsize="small", loc="best")
    return _encode_png(figure)


def _create_figure(panel_count: int) -> Figure:
    """Create a grid of axes. Fixed margins render in half the time of a computed layout."""
    column_count = min(panel_count, _MAX_COLUMN_COUNT)
    row_count = math.ceil(panel_count / _MAX_COLUMN_COUNT)
    figure = Figure(figsize=(_PANEL_WIDTH_INCHES * column_count, _PANEL_HEIGHT_INCHES * row_count))
    grid = figure.add_gridspec(
        row_count,
        column_count,
        left=0.19 / column_count,
        right=0.98,
        bottom=0.14 / row_count,
        top=1 - 0.09 / row_count,
        wspace=0.3,
        hspace=0.35,
    )
    for index in range(panel_count):
        figure.add_subplot(grid[index])
    return figure


def _encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
