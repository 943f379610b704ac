"""Channel layout and uint8 quantization of the network's mask logits."""

import numpy as np

from emtn.core.findings import ParentRegion, select_findings

# A logit is stored as floor(LOGIT_ZERO + LOGIT_SCALE * logit), clipped to [0, 255].
LOGIT_ZERO, LOGIT_SCALE = 128, 16

# The first channels of every model. Each is conditional on the previous channel being positive.
NESTED_CHANNELS = ("lung", "lesion", "consolidation")
LUNG_CHANNEL, LESION_CHANNEL = 0, 1

# Lookup table from quantized logit to probability, evaluated at the center of each bin.
PROBABILITIES = (1 / (1 + np.exp((LOGIT_ZERO - 0.5 - np.arange(256)) / LOGIT_SCALE))).astype("f4")


def quantize_logit(logit: float) -> float:
    """Return `logit` on the quantized scale, without rounding or clipping."""
    return LOGIT_ZERO + LOGIT_SCALE * logit


def get_finding_channels(channels: tuple[str, ...], parent: ParentRegion) -> list[int]:
    """Return the indices in `channels` of the findings whose parent region is `parent`."""
    return [channels.index(spec.key) for spec in select_findings(channels) if spec.parent is parent]


def get_thoracic_channels(channels: tuple[str, ...]) -> list[int]:
    """Return the indices in `channels` of the lung and of the findings outside the lung."""
    return [LUNG_CHANNEL, *get_finding_channels(channels, ParentRegion.OUTSIDE_LUNG)]
