"""The slice indices of each step. An epoch is a function of the seed, so runs resume exactly."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emtn.core.diagnosis_classes import DIAGNOSIS_CLASSES, NORMAL_INDEX
from emtn.training.data.cache import CachedScan
from emtn.training.data.slice_store import SliceLabel, SliceStore
from emtn.training.settings import Selection, Settings

_EXTENT_BIN_EDGES = (0.03, 0.08, 0.2)  # fraction of the lung
_LESION_FRACTION_FLOOR = 0.001  # gives slices without a pseudo-labelled lesion some weight
_MAX_WEIGHTED_LESION_FRACTION = 0.1


class BatchLayout(NamedTuple):
    """Row counts of the consecutive sections of a step's indices."""

    bag_slices: int
    mask_slices: int
    neighbors: int  # of the first mask slices, to simulate thick slabs
    lesion_donors: int
    focal_donors: int
    hosts: int  # negative slices that receive the lesions of bag slices


class EpochPlan(NamedTuple):
    indices: np.ndarray  # [step, sum(layout)]: into the store
    bag_classes: np.ndarray  # [step, bag]: into DIAGNOSIS_CLASSES


def count_transformed_rows(probability: float, row_count: int) -> int:
    """Return a fixed row count that covers the mean and one standard deviation of a binomial.

    Args:
        probability: That a row is transformed.
        row_count: Rows in the batch.
    """
    mean = probability * row_count
    return min(row_count, math.ceil(mean + math.sqrt(mean)))


def select_slices(
    slice_count: int,
    bag_size: int,
    selection: Selection,
    rng: np.random.Generator,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return the sorted indices of a bag's slices (paper, sections 4.1 and 5.2.1).

    Args:
        slice_count: Slices in the scan. A smaller scan gives all of them.
        bag_size: Slices to select.
        selection: Random, or consecutive slices at the front, middle or back.
        rng: Source of randomness.
        weights: Positive relative probabilities `[slice_count]` for the random selection.
    """
    bag_size = min(bag_size, slice_count)
    if selection == "random":
        keys = rng.exponential(size=slice_count) / (1 if weights is None else weights)
        return np.sort(keys.argsort()[:bag_size])
    spare_count = slice_count - bag_size
    start = {"front": 0, "middle": spare_count // 2, "back": spare_count}[selection]
    return np.arange(start, start + bag_size)


def get_bag_class(scan: CachedScan, settings: Settings) -> int | None:
    """Return the scan's index into DIAGNOSIS_CLASSES, or None if it gives no bags.

    Args:
        scan: A training scan.
        settings: Gives the sources whose diagnoses are learned.
    """
    case, sources = scan.case, settings.diagnosis_sources
    if settings.bags_per_step and case.diagnosis and (not sources or case.source in sources):
        return DIAGNOSIS_CLASSES.index(case.diagnosis)
    return None


def list_mask_slices(scan: CachedScan, settings: Settings) -> Sequence[int]:
    """Return the scan's slices that can be drawn for their masks.

    Args:
        scan: A training scan.
        settings: A source in `mask_source_weights` gives its slices even without masks.
    """
    if not settings.mask_slices_per_step:
        return ()
    if not scan.case.mask and scan.case.source in settings.mask_source_weights:
        return range(scan.slice_count)
    return scan.annotated_slices


class BatchSampler:
    """Draws bags of diagnosed patients, single slices for their masks, and synthesis donors.

    Attributes:
        scans_by_class: Scan indices by class index. Empty with fewer than two classes.
        mask_indices: The slices that can be drawn for their masks.
    """

    def __init__(self, store: SliceStore, *, draws_masks: bool, draws_bags: bool) -> None:
        self.store, self.settings = store, store.settings
        settings = self.settings
        classes = [get_bag_class(scan, settings) if draws_bags else None for scan in store.scans]
        present = sorted({index for index in classes if index is not None})
        self.scans_by_class = {
            index: np.flatnonzero([value == index for value in classes])
            for index in (present if len(present) > 1 else ())
        }
        self.mask_indices = np.array(
            [
                offset + index
                for scan, offset in zip(store.scans, store.offsets, strict=False)
                for index in (list_mask_slices(scan, settings) if draws_masks else ())
            ],
            np.int64,
        )
        self._mask_weights = self._weigh_mask_slices()
        self.bag_count = settings.bags_per_step if self.scans_by_class else 0
        bag_slices = self.bag_count * settings.bag_size
        mask_slices = settings.mask_slices_per_step if len(self.mask_indices) else 0
        labels = store.reference_slice_labels[self.mask_indices]
        has_mask = np.array([bool(scan.case.mask) for scan in store.scans], bool)
        is_outlined = has_mask[store.scan_indices[self.mask_indices]]
        self._donor_pools = {
            "lesion_donors": (labels == SliceLabel.POSITIVE) & is_outlined,
            "focal_donors": labels == SliceLabel.FOCAL,
            "hosts": labels == SliceLabel.NEGATIVE,
        }

        def count_donors(name: str, probability: float, row_count: int) -> int:
            is_available = settings.augment and self._donor_pools[name].any()
            return count_transformed_rows(probability, row_count) if is_available else 0

        self.layout = BatchLayout(
            bag_slices,
            mask_slices,
            round(settings.augmentation.thick_slab * mask_slices) if settings.augment else 0,
            count_donors("lesion_donors", settings.paste_lesions / 2, mask_slices),
            count_donors("focal_donors", settings.synthesis.pasted_mass / 2, mask_slices),
            count_donors("hosts", settings.transplant_lesions * 2 / 3, bag_slices),
        )

    @property
    def steps_per_pass(self) -> int:
        """The number of steps that show each patient, or each mask, about once."""
        patient_count = sum(
            len({self.store.scans[index].case.patient for index in indices.tolist()})
            for indices in self.scans_by_class.values()
        )
        return max(
            math.ceil(patient_count / max(self.settings.bags_per_step, 1)),
            math.ceil(len(self.mask_indices) / max(self.settings.mask_slices_per_step, 1)),
        )

    def sample_epoch(self, step_count: int, epoch: int, rank: int = 0) -> EpochPlan:
        """Draw the indices of consecutive steps.

        Args:
            step_count: Steps to draw.
            epoch: Seeds the draw, with the run's seed.
            rank: The process, in distributed training.
        """
        # Separate streams give a single-task network the same slices as a multi-task network.
        bag_rng, mask_rng = np.random.default_rng([self.settings.seed, rank, epoch]).spawn(2)
        classes = self._sample_classes(step_count, bag_rng)
        bags = self._sample_bags(classes.ravel(), bag_rng).reshape(step_count, -1)

        def sample_pool(count: int, is_in_pool: np.ndarray | bool = True) -> np.ndarray:
            if not count:
                return np.empty((step_count, 0), np.int64)
            weights = self._mask_weights * is_in_pool
            return mask_rng.choice(self.mask_indices, (step_count, count), p=_normalize(weights))

        masks = sample_pool(self.layout.mask_slices)
        neighbors = self._find_negative_neighbors(masks[:, : self.layout.neighbors])
        donors = [
            sample_pool(getattr(self.layout, name), pool)
            for name, pool in self._donor_pools.items()
        ]
        return EpochPlan(np.concatenate([bags, masks, neighbors, *donors], axis=1), classes)

    def _weigh_mask_slices(self) -> np.ndarray:
        """Weigh sources as set, patients by the root of their slice count, and disease twice."""
        store, indices = self.store, self.mask_indices
        if not self.settings.balanced:
            return np.ones(len(indices))
        scans = [store.scans[index] for index in store.scan_indices[indices]]
        counts = Counter(scan.case.patient for scan in scans)
        weights = np.array(
            [
                (1 + (index in scan.positive_slices or index in scan.finding_slices))
                / math.sqrt(counts[scan.case.patient])
                for scan, index in zip(
                    scans, indices - store.offsets[store.scan_indices[indices]], strict=True
                )
            ]
        )
        sources = [scan.case.source for scan in scans]
        return _scale_by_source(
            weights, sources, dict.fromkeys(sources, 1.0) | self.settings.mask_source_weights
        )

    def _find_negative_neighbors(self, indices: np.ndarray) -> np.ndarray:
        """Return the next slice where both are negative and of one scan, else the slice itself."""
        store = self.store
        following = np.minimum(indices + 1, len(store) - 1)
        is_usable = store.scan_indices[following] == store.scan_indices[indices]
        for candidates in (indices, following):
            is_usable &= store.slice_labels[candidates] == SliceLabel.NEGATIVE
        return np.where(is_usable, following, indices)

    def _sample_classes(self, step_count: int, rng: np.random.Generator) -> np.ndarray:
        classes, shape = list(self.scans_by_class), (step_count, self.bag_count)
        if not classes:
            return np.empty(shape, np.int64)
        if self.settings.balanced:
            return np.stack(
                [np.resize(rng.permutation(classes), shape[1]) for _ in range(shape[0])]
            )
        sizes = np.array([len(indices) for indices in self.scans_by_class.values()])
        return rng.choice(classes, shape, p=_normalize(sizes))

    def _sample_bags(self, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `[bag, bag_size]` indices. A scan with fewer slices repeats them."""
        store, settings = self.store, self.settings
        slice_weights = self._weigh_bag_slices()
        scan_indices = np.empty(len(classes), np.int64)
        for index, weights in self._weigh_scans(slice_weights).items():
            is_class = classes == index
            scan_indices[is_class] = rng.choice(
                self.scans_by_class[index], is_class.sum(), p=_normalize(weights)
            )
        bags = np.empty((len(classes), settings.bag_size), np.int64)
        for bag, scan_index in zip(bags, scan_indices, strict=True):
            start, stop = store.offsets[scan_index : scan_index + 2]
            selected = select_slices(
                stop - start, len(bag), settings.selection, rng, slice_weights[start:stop]
            )
            bag[:] = start + np.resize(selected, len(bag))
        return bags

    def _weigh_bag_slices(self) -> np.ndarray:
        """Favor slices with lesions: a small bag must not miss them. In a normal patient, that
        mines hard negatives."""
        if not self.settings.slice_supervision:
            return np.ones(len(self.store))
        fractions = np.nan_to_num(self.store.lesion_fractions).clip(
            0, _MAX_WEIGHTED_LESION_FRACTION
        )
        return np.where(self.store.extents == 0, 1e-9, np.sqrt(fractions + _LESION_FRACTION_FLOOR))

    def _weigh_scans(self, slice_weights: np.ndarray) -> dict[int, np.ndarray]:
        """Return the relative probabilities of each class's scans."""
        store, weights = self.store, {}
        for index, scan_indices in self.scans_by_class.items():
            cases = [store.scans[scan_index].case for scan_index in scan_indices.tolist()]
            scan_counts = Counter(case.patient for case in cases)
            patient_counts = Counter(source for source, _ in {(c.source, c.patient) for c in cases})
            weights[index] = _scale_by_source(
                np.array([1 / scan_counts[case.patient] for case in cases]),
                [case.source for case in cases],
                dict(patient_counts) | self.settings.diagnosis_source_weights,
            )
        etiologies = range(NORMAL_INDEX)
        if not weights.keys() >= set(etiologies) or np.isnan(store.lesion_fractions).any():
            return weights
        # One etiology may be milder in a cohort by chance, so their extents are partly matched.
        totals = np.bincount(store.scan_indices, slice_weights * store.lesion_fractions)
        bins = np.digitize(
            totals / np.bincount(store.scan_indices, slice_weights), _EXTENT_BIN_EDGES
        )
        class_bins = [bins[self.scans_by_class[index]] for index in etiologies]
        histograms = np.array(
            [
                np.bincount(
                    class_bins[index], _normalize(weights[index]), len(_EXTENT_BIN_EDGES) + 1
                )
                for index in etiologies
            ]
        )
        for index in etiologies:
            ratios = (histograms.mean(axis=0) + 0.01) / (histograms[index] + 0.01)
            weights[index] = weights[index] * np.sqrt(ratios)[class_bins[index]]
        return weights


def _normalize(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum()


def _scale_by_source(
    weights: np.ndarray, sources: Sequence[str], totals: dict[str, float]
) -> np.ndarray:
    """Scale `weights` so that those of each source sum to its entry in `totals`."""
    names, inverse = np.unique(np.array(sources, str), return_inverse=True)
    factors = np.array([totals[name] for name in names]) / np.bincount(inverse, weights)
    return weights * factors[inverse]
