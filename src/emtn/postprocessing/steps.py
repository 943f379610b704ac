"""The post-processing steps. They add 3D context to a network that sees one slab at a time.

Each step works in place. Its keyword-only arguments are its parameters in model.json, where
`finding` is the name of a channel. No step removes a component because of its density, so
consolidation at the chest wall is kept.
"""

from collections.abc import Callable, Iterable

import cv2
import numpy as np

from emtn.core.components import Component, find_components, is_lesion_size
from emtn.core.findings import MASS
from emtn.core.logits import LOGIT_SCALE, LOGIT_ZERO, LUNG_CHANNEL, NESTED_CHANNELS, quantize_logit
from emtn.core.parallel import run_in_threads
from emtn.postprocessing.context import (
    PostprocessingContext,
    clear_empty_slabs,
    fill_component,
    sample_component,
)
from emtn.preprocessing.intensity import WATER_LEVEL

_MAX_VESSEL_FRACTION = 0.05  # of a hole in the lung; the wall around gastric gas covers more
# Logits are clipped to [-4, 4] so that smoothing does not erode lesions along z.
_SMOOTHING_RANGE = (int(quantize_logit(-4)), int(quantize_logit(4)))
_MIN_SMOOTHING_WEIGHT = 0.1
_MIN_SURFACE_FRACTION = 0.75  # of a component's footprint
_MIN_PARTIAL_VOLUME_SLABS = 1.3
_MAX_PLEURAL_DISTANCE = 2  # coarse voxels between bounding box and lung
_MIN_LEVEL_LUNG_FRACTION = 0.1  # of the largest lung area on any slab
# A pleural finding above this fraction of the lung's volume may have collapsed its lung entirely.
_MASSIVE_LUNG_FRACTION = 0.25
_RIM_KERNEL = np.ones((3, 3), np.uint8)


def fill_air_holes(logits: np.ndarray, slab: np.ndarray) -> None:
    """Label as lung each hole in the lung mask that contains air and no wall.

    Args:
        logits: One slab's logits, uint8 `[channel, S, S]`.
        slab: The network's input, uint8 `[S, S]`.
    """
    lung = (logits[LUNG_CHANNEL] >= LOGIT_ZERO).view(np.uint8)
    contours, hierarchy = cv2.findContours(lung, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    for index, contour in enumerate(contours):
        if hierarchy[0, index, 3] >= 0:  # a contour with a parent bounds a hole
            left, top, width, height = cv2.boundingRect(contour)
            box = np.s_[..., top : top + height, left : left + width]
            hole = cv2.fillPoly(np.zeros_like(lung[box]), [contour - (left, top)], 1) > lung[box]
            if (slab[box][hole] > WATER_LEVEL / 2).mean() <= _MAX_VESSEL_FRACTION:
                logits[box][:, hole] = 0
                logits[box][LUNG_CHANNEL, hole] = 255


def smooth_logits(context: PostprocessingContext, *, sigma_mm: float) -> None:
    """Smooth `context.logits` in place along z, with a Gaussian of `sigma_mm` (0 disables it)."""
    if not sigma_mm:
        return
    logits, positions = context.logits, context.estimated_positions_mm
    low, high = _SMOOTHING_RANGE
    is_active = logits.max(axis=(2, 3)) > low  # smoothing changes nothing where all are clipped
    kernels = {}  # for each slab, the weights of the slabs under its kernel
    for index, position in enumerate(positions):
        weights = np.exp(-0.5 * ((positions - position) / sigma_mm) ** 2)
        neighbors = np.flatnonzero(weights > _MIN_SMOOTHING_WEIGHT).tolist()
        if len(neighbors) > 1 and is_active[neighbors, LUNG_CHANNEL].any():
            kernels[index] = {n: weights[n] for n in neighbors}

    def smooth_channel(channel: int) -> None:
        planes = logits[:, channel]
        clipped: dict[int, np.ndarray] = {}  # unsmoothed copies of the slabs under the kernel
        for index, kernel in kernels.items():
            if not is_active[list(kernel), channel].any():
                continue
            clipped = {n: clipped[n] if n in clipped else planes[n].clip(low, high) for n in kernel}
            first, *others = kernel
            mean, total_weight = clipped[first], kernel[first]
            for neighbor in others:
                total_weight += kernel[neighbor]
                weight = kernel[neighbor] / total_weight
                mean = cv2.addWeighted(mean, 1 - weight, clipped[neighbor], weight, 0)
            cv2.copyTo(mean, cv2.inRange(mean, low + 1, high - 1), planes[index])

    run_in_threads(smooth_channel, range(logits.shape[1]))


def shift_lesion_logits(context: PostprocessingContext, *, offset: float) -> None:
    """Add `offset` to `context.lesion_logits` in place. Later steps see the shifted logits.

    The network draws the faint margin of a new patient's lesions too tightly. A positive `offset`
    with an equally raised `min_peak_logit` in `filter_lesions` is a hysteresis threshold.
    """
    for plane in context.lesion_logits:
        cv2.add(plane, offset * LOGIT_SCALE, plane)


def merge_bullae_into_lung(
    context: PostprocessingContext, *, finding: str, min_lung_fraction: float, max_solidity: float
) -> None:
    """Relabel all of `finding` as lung if it is small, or its sections are convex.

    The network takes a bulla or a cyst for a pneumothorax, but a pneumothorax is a crescent around
    the lung. In `context.logits`, the voxels get the lowest positive lung logit, so that
    `remove_extrapulmonary_components` still removes bowel gas.

    Args:
        context: Modified in place.
        finding: The channel of free air.
        min_lung_fraction: The smallest volume that is kept, relative to the lung's.
        max_solidity: The largest ratio of the sections' area to that of their convex hulls. It does
            not apply to a massive pneumothorax, which is convex too.
    """
    logits, coarse_mask = context.get_finding_logits(finding), context.compute_finding_mask(finding)
    lung_count = max(int(np.count_nonzero(context.compute_lung_mask())), 1)
    fraction = np.count_nonzero(coarse_mask) / lung_count
    sections = {
        index: (logits[index] >= LOGIT_ZERO) & (context.lung_logits[index] < LOGIT_ZERO)
        for index in np.flatnonzero(coarse_mask.any(axis=(1, 2)))
    }
    if fraction > _MASSIVE_LUNG_FRACTION or (
        fraction >= min_lung_fraction and _compute_solidity(sections.values()) <= max_solidity
    ):
        return
    for index, section in sections.items():
        context.logits[index][:, section] = 0
        context.lung_logits[index, section] = LOGIT_ZERO + 1
    logits[...] = 0


def remove_extrapulmonary_components(
    context: PostprocessingContext, *, min_size_fraction: float, min_mean_logit: float
) -> None:
    """Remove bowel gas and sinuses from `context.lung_logits`, in place.

    The largest component is kept. Another is kept if it meets two of three criteria: its size is
    at least `min_size_fraction` of the largest, its mean logit reaches `min_mean_logit`, and it
    overlaps the largest along z.
    """
    logits = context.lung_logits
    components = list(find_components(context.compute_lung_mask()))
    components.sort(key=lambda component: -component.voxel_count)
    for component in components[1:]:
        span, largest_span = component.box[0], components[0].box[0]
        criteria = (
            component.voxel_count >= min_size_fraction * components[0].voxel_count,
            sample_component(logits, component).mean() >= quantize_logit(min_mean_logit),
            span.start <= largest_span.stop and largest_span.start <= span.stop,
        )
        if sum(criteria) < 2:
            fill_component(logits, component)
    clear_empty_slabs(logits, context.compute_lung_mask())


def remove_diaphragm_false_positives(
    context: PostprocessingContext, *, finding: str, max_spacing_mm: float, keep_peak_logit: float
) -> None:
    """Remove lesions at the top of the diaphragm dome from `context.lesion_logits`.

    Such a lesion lies on one slab, does not touch the lung's outer contour, and has lung above it
    but not below. It is kept if the logit of `finding` reaches `keep_peak_logit` within it. The
    step is skipped if slabs are more than `max_spacing_mm` apart.
    """
    if context.spacing_mm > max_spacing_mm:
        return
    lung, finding_logits = context.compute_lung_mask(), context.get_finding_logits(finding)
    lung_areas = np.count_nonzero(lung, axis=(1, 2))
    for component in find_components(context.compute_lesion_mask()):
        span, *area = component.box
        index = span.start
        if len(component.mask) > 1 or not 0 < index < len(lung) - 1:
            continue
        overlaps = {n: lung[n, *area][component.mask[0]].mean() for n in (index - 1, index + 1)}
        below, above = sorted(overlaps, key=overlaps.__getitem__)
        if (
            min(1 - overlaps[below], overlaps[above]) > _MIN_SURFACE_FRACTION
            and lung_areas[below] > lung_areas[index] / 2  # otherwise the lung ends here
            and sample_component(finding_logits, component).max() < quantize_logit(keep_peak_logit)
            and not _touches_outer_contour(component, lung)
        ):
            fill_component(context.lesion_logits, component)


def filter_lesions(
    context: PostprocessingContext, *, min_area_mm2: float, min_peak_logit: float
) -> None:
    """Remove small and low-confidence lesions.

    Args:
        context: Its lesion logits are modified in place.
        min_area_mm2: The area that a lesion must reach on some slab.
        min_peak_logit: The logit that a lesion must reach at some voxel.
    """

    def is_false_positive(component: Component) -> bool:
        area_mm2 = component.max_section_pixels * context.coarse_pixel_mm2
        peak = sample_component(context.lesion_logits, component).max()
        is_large = is_lesion_size(area_mm2, min_area_mm2=min_area_mm2)
        return not is_large or peak < quantize_logit(min_peak_logit)

    _remove_lesions(context, is_false_positive)


def remove_partial_volume_artifacts(
    context: PostprocessingContext, *, max_thickness_mm: float, keep_mass_logit: float = np.inf
) -> None:
    """Remove lesions up to `max_thickness_mm` thick on the lung's upper or lower surface.

    A slice that is tangent to the diaphragm, the heart or the aorta resembles a flat lesion.
    On thick slices so does a pleural mass: a lesion on the lung's outer contour is kept if its mass
    logit exceeds `keep_mass_logit`. The step is skipped unless `context.is_contiguous`.
    """
    if not (max_thickness_mm and context.is_contiguous):
        return
    lung = context.compute_lung_mask()
    max_slab_count = max(max_thickness_mm / context.spacing_mm, _MIN_PARTIAL_VOLUME_SLABS)

    def is_pleural_mass(component: Component) -> bool:
        if MASS.key not in context.channels:
            return False
        peak = sample_component(context.get_finding_logits(MASS.key), component).max()
        return peak > quantize_logit(keep_mass_logit) and _touches_outer_contour(component, lung)

    def is_partial_volume_artifact(component: Component) -> bool:
        footprint_area = np.count_nonzero(component.mask.any(axis=0))
        if component.voxel_count > max_slab_count * footprint_area or is_pleural_mass(component):
            return False
        span, *area = component.box
        padded = lung[:, *area].take(range(span.start - 1, span.stop + 1), axis=0, mode="clip")
        is_on_surface = (component.mask & ~(padded[:-2] & padded[2:])).any(axis=0)
        return bool(is_on_surface.sum() > _MIN_SURFACE_FRACTION * footprint_area)

    _remove_lesions(context, is_partial_volume_artifact)


def merge_consolidation_rims(context: PostprocessingContext) -> None:
    """Label as consolidation the GGO, up to two pixels wide, that borders a consolidation.

    Partial volume gives the edge of any consolidation the density of ground glass. The
    consolidation channel of `context.logits` is modified in place.
    """
    for index in np.flatnonzero(context.compute_lesion_mask().any(axis=(1, 2))):
        logits = context.logits[index, : len(NESTED_CHANNELS)]
        lung, lesion, is_dense = logits >= LOGIT_ZERO
        consolidation = (lung & lesion & is_dense).view(np.uint8)
        ggo = (lung & lesion & ~is_dense).view(np.uint8)
        is_thin = ggo > cv2.morphologyEx(ggo, cv2.MORPH_OPEN, _RIM_KERNEL)
        is_near = cv2.dilate(consolidation, _RIM_KERNEL, iterations=2).view(bool)
        logits[-1, is_thin & is_near] = LOGIT_ZERO


def filter_finding_components(
    context: PostprocessingContext, *, finding: str, min_peak_logit: float
) -> None:
    """Remove components of `finding` that do not reach `min_peak_logit`.

    Only that channel of `context.logits` is modified, so lesions are unchanged.
    """
    logits = context.get_finding_logits(finding)
    for component in find_components(context.compute_finding_mask(finding)):
        if sample_component(logits, component).max() < quantize_logit(min_peak_logit):
            fill_component(logits, component)


def filter_pleural_finding(
    context: PostprocessingContext, *, finding: str, min_area_mm2: float, min_peak_logit: float
) -> None:
    """Keep components of `finding` that adjoin the lung and reach `min_area_mm2` on some slab.

    A massive one need not adjoin it. Unless one of them reaches `min_peak_logit` level with the
    lungs, that whole channel of `context.logits` is cleared. Below the lungs, liver resembles fluid
    and gastric gas free air.
    """
    logits, lung = context.get_finding_logits(finding), context.compute_lung_mask()
    lung_areas = lung.sum(axis=(1, 2))
    is_level, is_detected = lung_areas >= _MIN_LEVEL_LUNG_FRACTION * lung_areas.max(), False
    for component in find_components(context.compute_finding_mask(finding)):
        neighborhood = tuple(
            slice(max(span.start - _MAX_PLEURAL_DISTANCE, 0), span.stop + _MAX_PLEURAL_DISTANCE)
            for span in component.box
        )
        area_mm2 = component.max_section_pixels * context.coarse_pixel_mm2
        is_massive = component.voxel_count > _MASSIVE_LUNG_FRACTION * lung_areas.sum()
        if area_mm2 < min_area_mm2 or not (is_massive or lung[neighborhood].any()):
            fill_component(logits, component)
        else:
            slab_indices = component.box[0].start + np.nonzero(component.mask)[0]
            is_confident = sample_component(logits, component) >= quantize_logit(min_peak_logit)
            is_detected |= bool(is_level[slab_indices[is_confident]].any())
    if not is_detected:
        logits[...] = 0


def extend_finding(context: PostprocessingContext, *, finding: str, edge_logit: float) -> None:
    """Grow `finding` by hysteresis, to the connected voxels whose logit reaches `edge_logit` < 0.

    Fluid is nearly as dense as the chest wall, so the network is confident only of its center.

    The finding's channel of `context.logits` is shifted in place, so that its threshold stays at
    zero.
    """
    logits, seeds = context.get_finding_logits(finding), context.compute_finding_mask(finding)
    if edge_logit >= 0:
        return
    if not seeds.any():
        logits[...] = 0
        return
    shift = np.uint8(min(LOGIT_ZERO - quantize_logit(edge_logit), LOGIT_ZERO - 1))
    np.minimum(logits, 255 - shift, out=logits)
    logits += shift
    kept = np.zeros(logits.shape, np.uint8)
    for component in find_components(context.compute_finding_mask(finding)):
        if seeds[component.box][component.mask].any():
            fill_component(kept, component, 255)
    logits &= kept


def _compute_solidity(masks: Iterable[np.ndarray]) -> float:
    """Return the total area of the components of the 2D `masks` over that of their convex hulls."""
    contours = [
        contour
        for mask in masks
        for contour in cv2.findContours(
            mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
        )[0]
    ]
    hull_area = sum(cv2.contourArea(cv2.convexHull(contour)) for contour in contours)
    return sum(map(cv2.contourArea, contours)) / max(hull_area, 1)


def _remove_lesions(context: PostprocessingContext, predicate: Callable[[Component], bool]) -> None:
    lesions = context.compute_lesion_mask()
    for component in filter(predicate, find_components(lesions)):
        fill_component(context.lesion_logits, component)
        lesions[component.box] &= ~component.mask
    clear_empty_slabs(context.lesion_logits, lesions)


def _touches_outer_contour(component: Component, lung: np.ndarray) -> bool:
    """Return whether `component` touches the outer contour of `lung` on any slab."""
    boundary = np.zeros(lung[component.box[0]].shape, np.uint8)
    for plane, output in zip(lung[component.box[0]].view(np.uint8), boundary, strict=True):
        contours, _ = cv2.findContours(plane, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(output, contours, -1, 1)
    return bool(boundary[:, *component.box[1:]][component.mask].any())
