"""The hyperparameters of EMTN, as stored in run.json and model.json, and their presets."""

from dataclasses import dataclass, replace
from typing import Literal

PresetName = Literal["paper", "compact", "standard", "extended", "large"]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Layer sizes of EMTN. Field names are stored keys."""

    encoder: Literal["plain", "residual"]
    encoder_widths: tuple[tuple[int, ...], ...]  # one block per resolution, one width per layer
    decoder_widths: tuple[tuple[int, ...], ...]
    concatenate_skips: bool  # if False, both maps are projected and added, which is cheaper
    attention_width: int
    pooled_blocks: int  # number of final encoder blocks that feed the diagnosis
    lesion_guided: bool  # pool features under the predicted lung and lesions, not on a grid
    embedding_width: int
    heads: int
    side_path: Literal["none", "shallow", "deep"] = "none"  # the detail encoder
    mask_channels: tuple[str, ...] = ("lung", "lesion", "consolidation")
    finds_upright: bool = False  # has the rotation classifier


PRESETS: dict[PresetName, Architecture] = {
    "paper": Architecture(
        encoder="plain",
        encoder_widths=((64, 64), (64, 64), (128, 128), (128, 256)),
        decoder_widths=((128, 128), (64, 64), (64, 64)),
        concatenate_skips=True,
        attention_width=64,
        pooled_blocks=1,
        lesion_guided=False,
        embedding_width=256,
        heads=8,
    ),
    "compact": Architecture(
        encoder="residual",
        encoder_widths=((64,), (64,), (128,), (256,)),
        decoder_widths=((96,), (48,), (32, 32)),
        concatenate_skips=False,
        attention_width=16,
        pooled_blocks=2,
        lesion_guided=True,
        embedding_width=96,
        heads=4,
        side_path="shallow",
    ),
}
PRESETS["standard"] = replace(
    PRESETS["compact"],
    decoder_widths=((96,), (64, 64), (32, 32)),
    side_path="deep",
    mask_channels=("lung", "lesion", "consolidation", "mass", "effusion"),
    finds_upright=True,
)
PRESETS["extended"] = replace(
    PRESETS["standard"],
    decoder_widths=((96,), (64, 64), (32, 48)),
    mask_channels=(*PRESETS["standard"].mask_channels, "pneumothorax"),
)
PRESETS["large"] = replace(
    PRESETS["extended"],
    encoder_widths=((64,), (64, 64), (128, 128), (256, 256)),
    decoder_widths=((128, 128), (64, 64), (48, 48)),
)
