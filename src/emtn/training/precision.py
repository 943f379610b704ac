"""Mixed precision: bfloat16 on devices that compute it natively, and float32 elsewhere."""

from functools import cache

import torch


@cache
def has_fast_bfloat16(device_type: str) -> bool:
    """Return whether the device has bfloat16 instructions.

    Args:
        device_type: `cpu` or `cuda`.
    """
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def autocast(device: torch.device) -> torch.autocast:
    """Return the context for a forward pass. It caches no casts, which a CUDA graph forbids.

    Args:
        device: Where the network runs.
    """
    return torch.autocast(
        device.type, torch.bfloat16, enabled=has_fast_bfloat16(device.type), cache_enabled=False
    )
