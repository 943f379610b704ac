"""The chest's orientation: the header's, unless the anatomy clearly contradicts it.

A mirror image alone never overrules a header, because situs inversus looks the same.
"""

from dataclasses import replace

import numpy as np

from emtn.core.geometry import ImageGeometry
from emtn.core.logits import LOGIT_ZERO, LUNG_CHANNEL
from emtn.core.notices import Notice
from emtn.core.scan import Scan
from emtn.preprocessing.lung_shape import (
    LungShape,
    estimate_orientation,
    find_mediastinum_column,
    flip_moments,
)
from emtn.preprocessing.midline import sample_lung_masks

_MIN_ROTATION_MARGIN = 1.5  # mean log-probability above that of no rotation
_MIN_LOG_PROBABILITY = -6

# Thresholds on the log-odds of `OrientationEvidence`.
_MIN_OVERRULING_LOG_ODDS = 4  # to override a header, or the layout of an image stack
_MIN_BACK_TO_FRONT_LOG_ODDS = 7  # to override the network too; airless dorsal lung mimics this
_MIN_DECISIVE_LOG_ODDS = 2  # if the header has no orientation or is already contradicted
_PARTIAL_COVERAGE_FACTOR = 1.5

_ROTATION_DESCRIPTIONS = {1: "on its side", 2: "back to front", 3: "on its side"}


def estimate_quarter_turns(logits: np.ndarray, log_probabilities: np.ndarray) -> int | None:
    """Return the chest's rotation in counterclockwise quarter turns.

    Args:
        logits: uint8 `[slab, channel, S, S]`. Slabs are weighted by their lung area.
        log_probabilities: The network's rotation output, `[slab, 4]`.

    Returns:
        0 to 3, or None if undoing that rotation does not place two lungs side by side. A single
        lung resembles a rotated chest.
    """
    areas = (logits[:, LUNG_CHANNEL, ::4, ::4] >= LOGIT_ZERO).sum(axis=(1, 2))
    scores = np.average(log_probabilities.clip(_MIN_LOG_PROBABILITY), axis=0, weights=areas + 1)
    turns = int(scores.argmax()) if scores.max() - scores[0] > _MIN_ROTATION_MARGIN else 0
    upright = np.rot90(sample_lung_masks(logits), -turns, axes=(1, 2))
    return None if find_mediastinum_column(upright) is None else turns


def resolve_orientation(
    scan: Scan, geometry: ImageGeometry, shape: LungShape
) -> tuple[ImageGeometry, tuple[Notice, ...]]:
    """Decide the orientation from the header, the network's rotation and the lungs' shape.

    Args:
        scan: The scan as it was read.
        geometry: Its geometry with the in-plane rotation that localization proposes.
        shape: The lungs as segmented in that geometry.

    Returns:
        The geometry to analyze in, and notices that describe any correction or conflict. It has no
        orientation if the header is contradicted and the anatomy does not show the sides.
    """
    factor = 1 if shape.is_whole else _PARTIAL_COVERAGE_FACTOR
    overruling, decisive = factor * _MIN_OVERRULING_LOG_ODDS, factor * _MIN_DECISIVE_LOG_ODDS
    # Zero moments give log-odds of 0: no evidence.
    moments = shape.moments * shape.shows_orientation
    evidence = estimate_orientation(moments)
    turns, has_header = geometry.correction[0], scan.grid.has_orientation

    is_rotated = turns or geometry.roll_degrees
    if has_header and turns and not geometry.roll_degrees and evidence.posterior < 0:
        # The shape does not confirm the network's rotation, unless it only reverses its direction.
        if turns == 2 or evidence.posterior > -decisive:
            return scan.grid, (_create_conflict_notice("may be rotated within the slices"),)
        is_back_to_front = True
    else:
        limit = overruling if is_rotated else _MIN_BACK_TO_FRONT_LOG_ODDS
        is_back_to_front = shape.has_two_lungs and evidence.posterior < -limit
    if is_back_to_front:
        turns, moments = (turns + 2) % 4, flip_moments(flip_moments(moments, 1), 2)
    geometry = geometry.with_rotation(turns)
    if not has_header:
        return geometry, _create_rotation_notices(geometry)

    is_order_inferred = any(notice.code == "slice_order_inferred" for notice in scan.notices)
    min_superior = 0 if is_order_inferred else -overruling
    if evidence.superior < min_superior:
        geometry, moments = replace(geometry, reverses_slices=True), flip_moments(moments, 0)

    # A header error permutes or flips axes. An oblique angle is the patient's posture instead, and
    # leaves the header's handedness valid.
    errors = []
    if turns and not geometry.roll_degrees:
        errors.append(f"lies {_ROTATION_DESCRIPTIONS[turns]}")
    if geometry.reverses_slices and not is_order_inferred:
        errors.append("has head and feet swapped")
    if not errors:
        conflicts = find_orientation_conflicts(replace(shape, moments=moments))
        return geometry, (*_create_rotation_notices(geometry), *conflicts)

    left = estimate_orientation(moments).left if shape.has_two_lungs else 0
    has_sides = abs(left) >= decisive
    if has_sides and left < 0:
        geometry = geometry.with_rotation(turns, mirrored=True)
        geometry = replace(geometry, roll_degrees=-geometry.roll_degrees)
    sides = (
        "Left and right were determined from the impressions of the heart and the aorta on the "
        "lungs, which situs inversus would reverse."
        if has_sides
        else "It does not show which side is which, so no sides, lobes or zones are reported."
    )
    message = (
        f"According to the header, the chest {' and '.join(errors)}. The anatomy was followed "
        f"instead; --trust-header prevents that. {sides}"
    )
    notice = Notice("orientation_contradicted", message)
    return replace(geometry, has_orientation=has_sides), (notice,)


def find_orientation_conflicts(shape: LungShape) -> tuple[Notice, ...]:
    """Return a notice if `shape` disagrees with the orientation in which it was segmented."""
    evidence = estimate_orientation(shape.moments)
    factor = 1 if shape.is_whole else _PARTIAL_COVERAGE_FACTOR
    if not shape.shows_orientation:
        return ()
    if evidence.posterior < -factor * _MIN_DECISIVE_LOG_ODDS:
        return (_create_conflict_notice("may lie back to front"),)
    if evidence.superior < -factor * _MIN_DECISIVE_LOG_ODDS:
        return (_create_conflict_notice("may have head and feet swapped"),)
    if shape.has_two_lungs and evidence.left < -factor * _MIN_DECISIVE_LOG_ODDS:
        return (_create_conflict_notice("may be mirrored, or have situs inversus"),)
    return ()


def _create_conflict_notice(description: str) -> Notice:
    return Notice(
        "orientation_uncertain",
        f"The anatomy suggests that the chest {description}. The header was followed: check the "
        "sides and zones.",
    )


def _create_rotation_notices(geometry: ImageGeometry) -> tuple[Notice, ...]:
    """Describe a rotation that contradicts no header."""
    turns = geometry.correction[0]
    suffix = "so it was rotated upright for the analysis. The mask has the input's orientation."
    if geometry.roll_degrees:
        degrees = abs((geometry.roll_degrees - 90 * turns + 180) % 360 - 180)
        return (Notice("rolled", f"The chest is rolled by {degrees:.0f} degrees, {suffix}"),)
    if turns:
        description = _ROTATION_DESCRIPTIONS[turns]
        return (Notice("turned", f"The chest lies {description} in the images, {suffix}"),)
    return ()
