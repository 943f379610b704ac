"""Migrations of training runs: run.json, checkpoints, and the built-in recipes of each format."""

from collections.abc import Callable

from emtn.storage.migrations.model import ARCHITECTURES
from emtn.storage.serialization import Document

_FORMAT_1_RECIPES: dict[str, Document] = {
    "compact": {},
    "fine-tune": {
        "start_from": "bundled",
        "learning_rate": 4e-4,
        "epochs": 6,
        "steps_per_epoch": 100,
    },
    "bundled": {
        "diagnosis_sources": ["cc-ccii"],
        "lesion_only_sources": ["cc-ccii"],
        "encoder_weights": "resnet18.safetensors",
        "bags_per_step": 10,
        "bag_size": 1,
        "mask_slices_per_step": 14,
        "epochs": 25,
        "mask_source_weights": {
            "medseg-slices": 0.26,
            "medseg-volumes": 0.2,
            "coronacases": 0.24,
            "lung-slices": 0.25,
            "lidc-clear": 0.05,
        },
    },
    "paper": {
        "preset": "paper",
        "region": "lung",
        "hold_out": "7:2:1",
        "bag_size": 100,
        "bags_per_step": 1,
        "mask_slices_per_step": 8,
        "optimizer": "sgd",
        "learning_rate": 1e-4,
        "weight_decay": 1e-4,
        "schedule": "step",
        "epochs": 100,
        "steps_per_epoch": 0,
        "augment": False,
        "clear_padding": 0,
        "slice_supervision": False,
    },
    "study": {
        "image_size": 128,
        "bag_size": 4,
        "mask_slices_per_step": 6,
        "epochs": 5,
        "clear_padding": 0,
        "slice_supervision": False,
        "optimizer": "adamw",
    },
}
_FORMAT_2_RECIPES: dict[str, Document] = {
    "bundled": {
        "preset": "standard",
        "region": "predicted",
        "encoder_weights": "resnet18.safetensors",
        "diagnosis_sources": ["cc-ccii", "per-covid", "iq-normal"],
        "diagnosis_pixels": 104,
        "lesion_only_sources": ["cc-ccii"],
        "transplant_lesions": 0.35,
        "bags_per_step": 8,
        "bag_size": 1,
        "mask_slices_per_step": 16,
        "relabel_at": [0.1, 0.35, 0.65],
        "epochs": 60,
        "diagnosis_source_weights": {"cc-ccii": 2, "per-covid": 1, "iq-normal": 1},
        "mask_source_weights": {
            "medseg-slices": 0.22,
            "medseg-volumes": 0.16,
            "coronacases": 0.18,
            "lung-slices": 0.08,
            "lidc-clear": 0.02,
            "luna-clear": 0.05,
            "iq-normal": 0.07,
            "per-covid": 0.13,
            "tumour": 0.1,
            "effusion": 0.09,
        },
    },
}
# By run format: the built-in recipes that have changed since, so that the command that started a
# run also resumes it.
RELEASED_RECIPES = {1: _FORMAT_1_RECIPES, 2: _FORMAT_2_RECIPES}


def get_record_migrations(preset: str, lesion_guided: bool) -> list[Callable[[Document], Document]]:
    """Return the steps that migrate run.json from format 1 and from format 2.

    Args:
        preset: From the run's settings.toml. These formats stored no architecture.
        lesion_guided: Likewise.
    """

    def migrate_format_1(record: Document) -> Document:
        return record | {"recipe_format": 1}

    def migrate_format_2(record: Document) -> Document:
        architecture = ARCHITECTURES[preset]
        is_guided = architecture["lesion_guided"] and lesion_guided
        return (
            {"recipe_format": 2}
            | record
            | {
                "architecture": architecture | {"lesion_guided": is_guided},
                "data": None,  # it hashed Python reprs of labels in another encoding
                "is_diagnosis_frozen": "kept_calibration" in record,
            }
        )

    return [migrate_format_1, migrate_format_2]


def migrate_checkpoint(checkpoint: Document) -> Document:
    """Convert a Lightning checkpoint of run format 1 or 2; return any other unchanged.

    Args:
        checkpoint: The loaded file.
    """
    if "state_dict" not in checkpoint:
        return checkpoint
    (monitor,) = (state for state in checkpoint["callbacks"].values() if "rows" in state)
    return {
        "module": {
            name: value
            for name, value in checkpoint["state_dict"].items()
            if not name.startswith(
                "diagnosis_loss."
            )  # recent embeddings, which refill in a few steps
        },
        "optimizer": checkpoint["optimizer_states"][0]["state"],
        "log": monitor["rows"],
    }
