"""The predictor: preprocessing, segmentation, post-processing and classification of one scan."""

import threading
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from emtn.core.errors import InputError
from emtn.core.logits import LESION_CHANNEL, LOGIT_ZERO, LUNG_CHANNEL, get_thoracic_channels
from emtn.core.notices import Notice
from emtn.core.parallel import ProgressCallback, ignore_progress, map_in_threads
from emtn.core.scan import Scan
from emtn.inference.backend import OnnxBackend
from emtn.inference.calibration import (
    EXTENT,
    LESION_EMBEDDING,
    compute_calibrated_probabilities,
    compute_network_features,
    get_lesion_percent,
    is_atypical,
)
from emtn.inference.devices import DEVICES
from emtn.inference.lesion_encoder import MIN_LESION_PERCENT, compute_lesion_embedding
from emtn.inference.lesion_features import (
    PATTERN_FEATURE_NAMES,
    compute_coarse_masks,
    compute_extent,
    compute_pattern_features,
)
from emtn.inference.model_bundle import BUNDLED_MODEL_DIRECTORY, INFO_FILE, ModelBundle
from emtn.inference.prediction import ModelRecord, Prediction
from emtn.inference.saliency import Attention, compute_saliency_map
from emtn.inference.user_classifier import UserClassifierSession
from emtn.postprocessing.context import PostprocessingContext
from emtn.postprocessing.registry import Stage, run_steps
from emtn.preprocessing.airless_lung import find_airless_lung
from emtn.preprocessing.input_validation import (
    compute_lung_fractions,
    has_confident_lungs,
    is_cut_by_padding,
    validate_chest,
)
from emtn.preprocessing.localization import (
    LocalizationNetwork,
    fit_roi_to_lungs,
    is_cut_by_roi,
    localize_lungs,
)
from emtn.preprocessing.lung_shape import LungShape, describe_lung_shape
from emtn.preprocessing.midline import find_midline
from emtn.preprocessing.mip_detection import reject_intensity_projection
from emtn.preprocessing.orientation import find_orientation_conflicts, resolve_orientation
from emtn.preprocessing.slice_transform import SliceTransform
from emtn.storage.output_directory import lock_directory

_SEARCH_SPACING_MM = 15  # between the slabs of the first pass, which finds the lungs along z
_PROGRESS_STAGE = "Analysing slices"
_UNCALIBRATED = Notice("uncalibrated", "This model's probabilities have not been calibrated.")
_load_lock = threading.Lock()


@dataclass(eq=False, repr=False, kw_only=True)
class _SlabOutputs(PostprocessingContext):
    """One scan's network outputs."""

    embeddings: np.ndarray  # [slab, D]


class Predictor:
    """A loaded model. Thread-safe."""

    def __init__(self, bundle: ModelBundle, device: str) -> None:
        self.bundle, self.info, self.device = bundle, bundle.info, device
        self.backend = OnnxBackend(bundle, device)
        self._user_classifier = UserClassifierSession(bundle) if self.info.user_classifier else None

    def predict(
        self,
        scan: Scan,
        *,
        explain: bool = True,
        trust_header: bool = False,
        embed_lesions: bool | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> Prediction:
        """Segment and classify a scan.

        Args:
            scan: The result of `read_scan`.
            explain: Whether to compute the heatmaps of the top key slices now.
            trust_header: Whether to keep the scan's orientation, whatever the anatomy shows.
            embed_lesions: Whether to compute the lesion embedding, without which the etiology is
                the network's alone. None computes it if the model's calibration uses it.
            progress: Called with the stage name, the completed slab count and the total.

        Raises:
            NoLungsError: If the scan does not show a chest.
            InputError: If it is an intensity projection, or its window cannot be measured.

        Example:
            result = measure(scan, load_model().predict(scan))
        """
        info = self.info
        reject_intensity_projection(scan)
        transform, outputs, notices = self._segment_upright(scan, trust_header, progress)
        logits, box = outputs.logits, transform.crop_resize.box
        midline = find_midline(logits, box, transform.crop_resize.segmentation)
        transform = replace(transform, canvas_midline=midline)

        lung_fractions = compute_lung_fractions(logits)
        largest = int(lung_fractions.argmax())
        slab = transform.extract_slabs(scan, [largest])[0]
        lung = logits[largest, LUNG_CHANNEL] >= LOGIT_ZERO
        is_confident = has_confident_lungs(transform, logits, lung_fractions, info.usual_lung_logit)
        validate_chest(scan, transform.crop_resize, slab, lung, is_confident=is_confident)
        if shape := _describe_lungs(outputs):
            notices += find_airless_lung(transform, shape)

        bag = np.flatnonzero(lung_fractions >= info.thresholds.min_bag_lung_share)
        class_logits, scores = self.backend.classify_bag(outputs.embeddings[bag])
        features = compute_network_features(class_logits)
        masks = compute_coarse_masks(logits, info.channels)
        features[EXTENT] = compute_extent(masks)
        if not info.weighted_feature_names.isdisjoint(PATTERN_FEATURE_NAMES):
            features |= compute_pattern_features(masks, (midline - box.left) / box.shape[1])
        if embed_lesions is None:
            embed_lesions = info.embedding_model is not None
        if embed_lesions and get_lesion_percent(features) >= MIN_LESION_PERCENT:
            lesion_mask = masks[LESION_CHANNEL]
            features[LESION_EMBEDDING] = compute_lesion_embedding(scan, transform, lesion_mask)
        probabilities = compute_calibrated_probabilities(features, info.calibration)
        prediction = Prediction(
            model=ModelRecord(info.name, info.id, self.device, info.reported_thresholds),
            model_directory=self.bundle.path,
            transform=transform,
            channels=info.channels,
            user_findings=tuple(finding.spec for finding in info.findings),
            logits=logits,
            calibration_features=features,
            class_probabilities=probabilities,
            has_atypical_lesions=is_atypical(features, info.calibration),
            attention=Attention(bag, outputs.embeddings[bag], scores),
            user_class_output=self._user_classifier.classify_bag(outputs.embeddings[bag])
            if self._user_classifier
            else None,
            is_cut_by_padding=is_cut_by_padding(slab, lung),
            notices=notices if info.temperatures else (*notices, _UNCALIBRATED),
        )
        indices = transform.slab_indices[prediction.top_key_slices].tolist() if explain else []
        heatmaps = map_in_threads(lambda n: self.explain_slab(scan, prediction, n), indices)
        return replace(prediction, heatmaps=dict(zip(indices, heatmaps, strict=True)))

    def explain_slab(self, scan: Scan, prediction: Prediction, slab_index: int) -> np.ndarray:
        """Return the coarse saliency map of a slab in the bag, for the most probable class.

        Args:
            scan: The scan of `prediction`.
            prediction: Supplies the slab transform, the attention and the class probabilities.
            slab_index: A slab in `prediction.attention.bag`.
        """
        image = prediction.transform.extract_slabs(scan, [slab_index])[0]
        class_index = int(prediction.class_probabilities.argmax())
        attention = prediction.attention
        return compute_saliency_map(self.backend, image, attention, slab_index, class_index)

    def _segment_upright(
        self, scan: Scan, trust_header: bool, progress: ProgressCallback
    ) -> tuple[SliceTransform, _SlabOutputs, tuple[Notice, ...]]:
        """Segment `scan`, and once more if the lungs' shape shows another orientation."""
        transform, outputs = self._localize_and_segment(scan, not trust_header, progress)
        if (shape := _describe_lungs(outputs)) is None:
            return transform, outputs, ()
        if trust_header:
            conflicts = find_orientation_conflicts(shape) if scan.grid.has_orientation else ()
            return transform, outputs, conflicts
        geometry, notices = resolve_orientation(scan, transform.grid, shape)
        if geometry.correction == transform.grid.correction and not geometry.reverses_slices:
            return replace(transform, grid=geometry), outputs, notices
        del outputs  # the logits are a large part of the peak memory
        return *self._localize_and_segment(replace(scan, grid=geometry), False, progress), notices

    def _localize_and_segment(
        self, scan: Scan, may_rotate: bool, progress: ProgressCallback
    ) -> tuple[SliceTransform, _SlabOutputs]:
        info = self.info
        network = LocalizationNetwork(
            predict=self.backend.predict_masks_and_rotation,
            channels=info.channels,
            image_size=info.image_size,
            roi_mode=info.region,
            slab_mm=info.preprocessing.slab_mm,
        )
        transform = localize_lungs(scan, network, may_rotate=may_rotate)
        outputs = self._segment_slabs(scan, transform, progress)
        if info.region == "predicted" and is_cut_by_roi(transform, outputs.logits):
            transform = fit_roi_to_lungs(transform, outputs.logits, info.channels)
            outputs = self._segment_slabs(scan, transform, progress)
        return transform, outputs

    def _segment_slabs(
        self, scan: Scan, transform: SliceTransform, progress: ProgressCallback
    ) -> _SlabOutputs:
        """Return post-processed outputs. Slabs far from any lung are skipped and stay zero."""
        info, backend, slab_count = self.info, self.backend, transform.slab_count
        logits = np.zeros((slab_count, len(info.channels), *[info.image_size] * 2), np.uint8)
        embeddings = np.zeros((slab_count, backend.embedding_size), np.float32)
        completed_count = 0

        def segment_batch(indices: np.ndarray) -> int:
            images = transform.extract_slabs(scan, indices)
            logits[indices], embeddings[indices] = backend.segment_slabs(images)
            for index, image in zip(indices, images, strict=True):
                run_steps(info.postprocessing, Stage.SLAB, logits[index], image)
            return len(indices)

        def segment_in_parallel(indices: np.ndarray) -> None:
            nonlocal completed_count
            size = backend.batch_size
            batches = (indices[start : start + size] for start in range(0, len(indices), size))
            for count in map_in_threads(segment_batch, batches):
                completed_count += count
                progress(_PROGRESS_STAGE, completed_count, slab_count)

        stride, positions = 1, transform.slab_positions_mm
        if positions is not None and slab_count > 1:
            stride = max(1, int(_SEARCH_SPACING_MM / np.diff(positions).max()))
        sampled = np.unique(np.append(np.arange(0, slab_count, stride), slab_count - 1))
        segment_in_parallel(sampled)
        thoracic_logits = logits[sampled[:, None], get_thoracic_channels(info.channels)]
        is_near_lung = np.zeros(slab_count, bool)
        for index in sampled[thoracic_logits.max(axis=(1, 2, 3)) >= LOGIT_ZERO]:
            is_near_lung[max(index - stride, 0) : index + stride] = True
        del thoracic_logits
        segment_in_parallel(np.setdiff1d(np.flatnonzero(is_near_lung), sampled))
        # Far from the lungs only some slabs were segmented, which would give a part of a finding.
        logits[~is_near_lung, len(info.channels) - len(info.findings) :] = 0
        progress(_PROGRESS_STAGE, slab_count, slab_count)
        context = _SlabOutputs(
            logits=logits,
            embeddings=embeddings,
            channels=info.channels,
            pixel_mm2=transform.slab_pixel_mm2,
            positions_mm=positions,
        )
        run_steps(info.postprocessing, Stage.VOLUME, context)
        return context


def load_model(location: str | Path | None = None, device: str = "cpu") -> Predictor:
    """Return a predictor, cached per process until its model.json changes.

    Args:
        location: A model directory, or None for the bundled model.
        device: "cpu" (int8), "cpu-float" or "cuda".

    Raises:
        InputError: If `location` is not a usable model, or `device` is unknown or unavailable.
    """
    if not isinstance(device, str) or device not in DEVICES:
        raise InputError(f"device must be one of {', '.join(DEVICES)}, not {device!r}")
    path = BUNDLED_MODEL_DIRECTORY if location is None else Path(location)
    with lock_directory(path):
        info_bytes = (path / INFO_FILE).read_bytes() if (path / INFO_FILE).is_file() else None
    if info_bytes is None:
        ModelBundle.open(path)  # raises an error that describes the directory
    with _load_lock:
        return _load_cached_model(path.resolve(), info_bytes, device)


def compute_slice_heatmap(scan: Scan, prediction: Prediction, axial_index: int) -> np.ndarray:
    """Return Grad-CAM++ in [0, 1] on the whole slice `axial_index` of `scan`, `[row, column]`.

    `prediction` stores the maps of its top key slices. Any other slice reloads the model.

    Raises:
        InputError: If the slice contains no lung, or the model directory has changed.
    """
    slab_index = int(prediction.transform.slab_indices[axial_index])
    coarse = prediction.heatmaps.get(slab_index)
    if coarse is None:
        if slab_index not in prediction.attention.bag:
            index = prediction.transform.grid.input_indices[axial_index]
            raise InputError(f"slice {index} contains no lung, so the classifier did not use it")
        predictor = load_model(prediction.model_directory, prediction.model.device)
        if predictor.info.id != prediction.model.id:
            raise InputError(
                f"{prediction.model_directory} now contains model {predictor.info.id}, but the "
                f"result was produced by model {prediction.model.id}"
            )
        coarse = predictor.explain_slab(scan, prediction, slab_index)
    heatmap = prediction.transform.resize_to_slice(coarse)
    return heatmap / (heatmap.max() or 1)


def _describe_lungs(outputs: PostprocessingContext) -> LungShape | None:
    return describe_lung_shape(outputs.logits, outputs.channels, outputs.positions_mm)


@lru_cache(maxsize=2)
def _load_cached_model(path: Path, info_bytes: bytes | None, device: str) -> Predictor:
    """`info_bytes` is only part of the cache key."""
    return Predictor(ModelBundle.open(path), device)
