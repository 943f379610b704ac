"""Migrations of model.json. All values are frozen: nothing here follows the current defaults."""

from typing import Any

from emtn.storage.serialization import Document

# The thresholds that format 1 kept in code, in the key order of format 2. Those from
# `min_illness_rate_percent` on were also the defaults for keys that a format 2 file omitted.
FORMAT_1_THRESHOLD_VALUES = {
    "min_probability": 0.65,
    "max_normal_rate_percent": 0.5,
    "min_kind_rate_percent": 2.0,
    "min_bag_lung_share": 0.002,
    "main_lung_share": 0.1,
    "sure_lung_logit": 2.5,
    "sure_lesion_logit": 2.0,
    "min_illness_rate_percent": 2,
    "min_normal_probability": 0.65,
    "min_covid19_probability": 0.65,
    "min_other_probability": 0.65,
    "slab_mm": 0,
    "smoothing_mm": 0,
    "blur_mm": 0,
    "sure_mass_logit": 5,
    "effusion_edge_logit": 0,
    "kind_fade_rate_percent": 0,
    "dome_step_mm": 0,
    "sure_effusion_logit": 0,
}
_FORMAT_2_THRESHOLD_DEFAULTS = dict(list(FORMAT_1_THRESHOLD_VALUES.items())[7:])
_FORMAT_2_KEYS = (
    "name id classes channels preset architecture image_size region intensity thresholds "
    "temperatures cue_weights usual_lung_logit trained_on"
)
_FORMAT_3_THRESHOLD_KEYS = (
    "min_probability max_normal_rate_percent min_kind_rate_percent min_bag_lung_share "
    "min_illness_rate_percent min_normal_probability min_covid19_probability "
    "min_other_probability kind_fade_rate_percent"
)
# The presets of formats 1 and 2.
ARCHITECTURES: dict[str, Document] = {
    "paper": {
        "encoder": "plain",
        "encoder_widths": [[64, 64], [64, 64], [128, 128], [128, 256]],
        "decoder_widths": [[128, 128], [64, 64], [64, 64]],
        "concatenate_skips": True,
        "attention_width": 64,
        "pooled_blocks": 1,
        "lesion_guided": False,
        "embedding_width": 256,
        "heads": 8,
    },
    "compact": {
        "encoder": "residual",
        "encoder_widths": [[64], [64], [128], [256]],
        "decoder_widths": [[96], [48], [32, 32]],
        "concatenate_skips": False,
        "attention_width": 16,
        "pooled_blocks": 2,
        "lesion_guided": True,
        "embedding_width": 96,
        "heads": 4,
        "side_path": "shallow",
    },
}
ARCHITECTURES["standard"] = ARCHITECTURES["compact"] | {
    "decoder_widths": [[96], [64, 64], [32, 32]],
    "side_path": "deep",
    "mask_channels": ["lung", "lesion", "consolidation", "mass", "effusion"],
    "finds_upright": True,
}


def normalize_legacy_model(document: Document) -> Document:
    """Return a valid format 1 or 2 `document` exactly as emtn 0.2.0 serialized it after loading.

    Stored batches identify their model by a digest of this dictionary.
    """
    if document["format_version"] == 1:
        document = _migrate_format_1(document)
        document["architecture"] = {
            key: value for key, value in document["architecture"].items() if key != "side_path"
        }
    stored, temperatures = document["thresholds"], document["temperatures"]
    normalized = document | {
        "thresholds": {
            key: float(stored[key]) if key in stored else default
            for key, default in FORMAT_1_THRESHOLD_VALUES.items()
        },
        "temperatures": temperatures and [float(value) for value in temperatures],
        "cue_weights": {
            task: {name: float(weight) for name, weight in weights.items()}
            for task, weights in document.get("cue_weights", {}).items()
        },
        "usual_lung_logit": float(document["usual_lung_logit"]),
    }
    return {"format_version": 2} | {key: normalized[key] for key in _FORMAT_2_KEYS.split()}


def _migrate_format_1(document: Document) -> Document:
    """Add the settings that format 1 kept in code."""
    return document | {
        "classes": ["covid19", "pneumonia", "normal"],
        "channels": ["lung", "lesion", "consolidation"],
        "architecture": ARCHITECTURES[document["preset"]],
        "intensity": {"air": 0, "water": 222},
        "thresholds": dict(FORMAT_1_THRESHOLD_VALUES),
    }


def _migrate_format_2(document: Document) -> Document:
    """Split `thresholds` by stage, and list the post-processing that format 2 hard-coded."""
    values = _FORMAT_2_THRESHOLD_DEFAULTS | document["thresholds"]
    steps = []

    def add_step(name: str, finding: str | None = None, **parameters: Any) -> None:
        if finding is None or finding in document["channels"]:
            steps.append({"name": name, "finding": finding, "parameters": parameters})

    add_step("fill_air_holes")
    if values["smoothing_mm"]:
        add_step("smooth_logits", sigma_mm=values["smoothing_mm"])
    add_step(
        "remove_extrapulmonary_components",
        min_size_fraction=values["main_lung_share"],
        min_mean_logit=values["sure_lung_logit"],
    )
    add_step("fill_enclosed_finding", "mass")
    if values["dome_step_mm"]:
        add_step(
            "remove_diaphragm_false_positives",
            "mass",
            max_spacing_mm=values["dome_step_mm"],
            keep_peak_logit=values["sure_mass_logit"],
        )
    add_step("filter_lesions", min_area_mm2=30.0, min_peak_logit=values["sure_lesion_logit"])
    if values["blur_mm"]:
        add_step("remove_partial_volume_artifacts", max_thickness_mm=values["blur_mm"])
    add_step("filter_finding_components", "mass", min_peak_logit=values["sure_mass_logit"])
    add_step(
        "filter_pleural_finding",
        "effusion",
        min_area_mm2=150.0,
        min_peak_logit=values["sure_effusion_logit"],
    )
    if values["effusion_edge_logit"]:
        add_step("extend_finding", "effusion", edge_logit=values["effusion_edge_logit"])
    return document | {
        "preprocessing": {"slab_mm": values["slab_mm"]},
        "postprocessing": steps,
        "thresholds": {key: values[key] for key in _FORMAT_3_THRESHOLD_KEYS.split()},
    }


def _migrate_format_3(document: Document) -> Document:
    """Drop the two steps that coupled the mask and the diagnosis."""
    removed = ("replace_diaphragm_embeddings", "remove_small_lesions_if_negative")
    steps = [step for step in document["postprocessing"] if step["name"] not in removed]
    return document | {"postprocessing": steps}


MODEL_MIGRATIONS = (_migrate_format_1, _migrate_format_2, _migrate_format_3)
