"""The five lobes, with lungmask's label values."""

from emtn.core.label_map import CodedConcept, SegmentDescription

_UPPER = CodedConcept("45653009", "SCT", "Upper lobe of lung")
_MIDDLE = CodedConcept("72481006", "SCT", "Middle lobe of right lung")
_LOWER = CodedConcept("90572001", "SCT", "Lower lobe of lung")

# The colours are from Paul Tol's muted palette for colour-blind readers.
LOBES = (
    SegmentDescription("left_upper", "Left upper lobe", 1, (136, 204, 238), _UPPER),
    SegmentDescription("left_lower", "Left lower lobe", 2, (68, 170, 153), _LOWER),
    SegmentDescription("right_upper", "Right upper lobe", 3, (221, 204, 119), _UPPER),
    SegmentDescription("right_middle", "Right middle lobe", 4, (204, 102, 119), _MIDDLE),
    SegmentDescription("right_lower", "Right lower lobe", 5, (170, 68, 153), _LOWER),
)


def get_lobe_side(lobe: SegmentDescription) -> str:
    """Return the patient's side that contains `lobe`: "left" or "right"."""
    return lobe.key.partition("_")[0]
