"""The airway tree: a wavefront from the trachea through voxels that a wall encloses."""

from dataclasses import dataclass
from typing import NamedTuple

import cc3d
import numpy as np

from emtn.measurements.anatomy.central_airways import CentralAirways
from emtn.measurements.anatomy.isotropic import HU_PER_LEVEL, IsotropicVolume, encode_hu
from emtn.measurements.anatomy.neighbourhood import DIRECTIONS, FACE_NEIGHBOURS, RINGS
from emtn.measurements.anatomy.records import AirwayMeasurements


class _TubeCriterion(NamedTuple):
    """A voxel is lumen if it is dark, and all rays of one ring around it meet a wall."""

    ray_length_mm: int
    max_excess_hu: int  # over the air in the trachea
    min_wall_contrast_hu: int


_CRITERIA = (_TubeCriterion(3, 300, 42), _TubeCriterion(14, 60, 400))  # narrow and wide airways
_CONTRAST_PER_EXCESS = 0.45  # a brighter voxel needs a stronger wall
_MAX_SEED_HU = -800
_EDGE_HU = -440  # about halfway between air and soft tissue
_MIN_RISE_HU = 40
_MAX_FRONT_SIZE = 3000
_SHELL_STEP_COUNT = 3
_LEAK_RATIO, _LEAK_ALLOWANCE = 2.5, 40
_MIN_BRANCH_SHELL_COUNT = 2
_MIN_LOBAR_SHELL_COUNT = 4  # a surgical stump is shorter
_RIM_STEP_COUNT = 2
_CARINA_CLEARANCE_MM = 12
_MIN_TRACHEA_LENGTH_MM = 10
_MIN_TREE_BRANCH_COUNT = 3


@dataclass(frozen=True, eq=False, repr=False)
class AirwayTree:
    """The airways on the 1 mm grid.

    Attributes:
        lumen: The sorted flat indices of the lumen.
        trachea_diameter_mm: As in `AirwayMeasurements`, as is `branch_count`.
        right_main_length_mm: From the carina to the first bifurcation on the patient's right;
            None if the tree lacks either.
    """

    lumen: np.ndarray
    trachea_diameter_mm: float | None = None
    branch_count: int = 0
    right_main_length_mm: float | None = None

    def build_measurements(self, volume_ml: float) -> AirwayMeasurements:
        """Return the stored record, with the `volume_ml` of the mask on the scan's grid."""
        return AirwayMeasurements(
            volume_ml=volume_ml,
            trachea_diameter_mm=self.trachea_diameter_mm,
            branch_count=self.branch_count,
        )


def segment_airways(volume: IsotropicVolume, central: CentralAirways) -> AirwayTree | None:
    """Grow the airway tree from the central airways, and measure it.

    Args:
        volume: The scan at 1 mm. It must contain `central.box`.
        central: The seed.

    Returns:
        None if the seed has no carina and does not reach the lung apex, like air in the
        oesophagus or an isolated bronchus.
    """
    grower = _TreeGrower(volume, central)
    if not grower.seeds.size:
        return None
    indices, parents, steps = grower.grow_core()
    shells = _ShellTree.from_wavefront(volume.levels.shape, indices, parents, steps)
    is_central = np.bincount(shells.ids, grower.is_seed[indices]) > shells.sizes / 2
    is_kept = shells.prune_leaks(is_central)
    branch_count, is_trachea = shells.count_branches(is_kept)
    has_carina = branch_count >= _MIN_TREE_BRANCH_COUNT and central.spans_midline
    if not (has_carina or central.reaches_apex):
        return None

    shell_ids = shells.ids[is_kept[shells.ids]]
    lumen, sources = grower.add_rim(indices[is_kept[shells.ids]])
    trachea = lumen[is_trachea[shell_ids[sources]]]
    return AirwayTree(
        np.sort(lumen),
        _measure_trachea_diameter(trachea, volume.levels.shape),
        branch_count,
        shells.measure_right_main_bronchus(is_kept),
    )


class _TreeGrower:
    """Region growing on flat indices, so that only the voxels near the tree are ever read."""

    def __init__(self, volume: IsotropicVolume, central: CentralAirways) -> None:
        self._shape = volume.levels.shape
        self._levels = volume.levels.ravel()
        self._strides = np.array([self._shape[1] * self._shape[2], self._shape[2], 1])
        distances_mm = np.arange(1, _CRITERIA[-1].ray_length_mm + 1)[:, None, None]
        ray_offsets = np.rint(distances_mm * DIRECTIONS).astype(int) @ self._strides
        self._face_offsets = (FACE_NEIGHBOURS @ self._strides)[:, None]
        scan_indices = [volume.sampling.get_scan_indices(axis) for axis in range(3)]
        grid_indices = [
            np.flatnonzero((indices >= span.start) & (indices < span.stop))
            for indices, span in zip(scan_indices, central.box, strict=True)
        ]
        lumen = central.lumen
        for axis, span in enumerate(central.box):
            lumen = lumen.take(scan_indices[axis][grid_indices[axis]] - span.start, axis)
        inside = np.unravel_index(np.flatnonzero(lumen), lumen.shape)
        seeds = self._strides @ np.array([i[j] for i, j in zip(grid_indices, inside, strict=True)])
        air_level = int(np.median(self._levels[seeds])) if seeds.size else 0
        levels = np.arange(256)
        # For each criterion: its rays, its brightest lumen, and the faintest wall by lumen level.
        self._criteria = [
            (
                ray_offsets[: criterion.ray_length_mm, :, None],
                air_level + criterion.max_excess_hu // HU_PER_LEVEL,
                levels
                + criterion.min_wall_contrast_hu / HU_PER_LEVEL
                + _CONTRAST_PER_EXCESS * (levels - air_level).clip(0),
            )
            for criterion in _CRITERIA
        ]
        self.seeds = seeds[self._levels[seeds] <= encode_hu(_MAX_SEED_HU)]
        self.is_seed = np.zeros(self._levels.size, bool)
        self.is_seed[self.seeds] = True

    def grow_core(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Run a breadth-first search from the highest slice of the seeds.

        Returns:
            For each accepted voxel: its flat index, the position of its parent in these arrays
            (its own for a root), and its number of steps from the root.
        """
        marks = self._create_visit_marks()
        front = self.seeds[self.seeds >= self.seeds[-1] // self._strides[0] * self._strides[0]]
        marks[front] = 1
        fronts, parents, start = [front], [np.arange(len(front))], 0
        while 0 < len(front) <= _MAX_FRONT_SIZE:
            candidates, sources = self._visit_neighbours(front, marks)
            is_accepted = self.is_seed[candidates]
            self._accept_lumen(candidates, is_accepted)
            parents.append(start + sources[is_accepted])
            start += len(front)
            front = candidates[is_accepted]
            fronts.append(front)
        steps = np.repeat(np.arange(len(fronts)), [len(front) for front in fronts])
        return np.concatenate(fronts), np.concatenate(parents), steps

    def add_rim(self, core: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Extend `core` to the wall: up to `_EDGE_HU`, or to the crest of a thinner wall.

        Returns:
            The flat indices of the lumen, and for each the position in `core` that it grew from.
        """
        marks = self._create_visit_marks()
        marks[core] = 1
        parts, part_sources = [core], [np.arange(len(core))]
        for _ in range(_RIM_STEP_COUNT):
            candidates, sources = self._visit_neighbours(parts[-1], marks)
            is_accepted = self._levels[candidates] <= encode_hu(_EDGE_HU)
            if len(parts) > 1:  # the intensity stops rising at the crest of a thin wall
                rise = self._levels[candidates].astype(int) - self._levels[parts[-1][sources]]
                is_accepted &= HU_PER_LEVEL * rise > _MIN_RISE_HU
            part_sources.append(part_sources[-1][sources[is_accepted]])
            parts.append(candidates[is_accepted])
        return np.concatenate(parts), np.concatenate(part_sources)

    def _create_visit_marks(self) -> np.ndarray:
        """Return 0 for each unvisited voxel. The lateral faces are marked, so no offset wraps."""
        marks = np.zeros(self._shape, np.uint8)
        marks[:, [0, -1]] = marks[:, :, [0, -1]] = 1
        return marks.ravel()

    def _visit_neighbours(
        self, front: np.ndarray, marks: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Mark and return the unvisited neighbours, and for each a parent's position in `front`."""
        neighbours = self._face_offsets + front
        # An index outside the volume is clipped to a corner, which is marked as visited.
        faces, sources = (marks.take(neighbours, mode="clip") == 0).nonzero()
        candidates = neighbours[faces, sources]
        # Of the faces that lead to one voxel, the last write wins, which removes duplicates.
        marks[candidates] = faces = faces.astype(np.uint8) + 1
        is_unique = marks[candidates] == faces
        return candidates[is_unique], sources[is_unique]

    def _accept_lumen(self, indices: np.ndarray, is_lumen: np.ndarray) -> None:
        """Set `is_lumen` for each voxel of `indices` that meets one of `_CRITERIA`."""
        levels = self._levels[indices]
        for offsets, max_level, wall_levels in self._criteria:
            (tested,) = ((levels <= max_level) > is_lumen).nonzero()
            if tested.size:
                ray_maxima = self._levels.take(offsets + indices[tested], mode="clip").max(axis=0)
                ring_minima = ray_maxima.take(RINGS.T, axis=0).min(axis=0)
                is_lumen[tested] = ring_minima.max(axis=0) >= wall_levels[levels[tested]]


@dataclass(frozen=True, eq=False)
class _ShellTree:
    """The connected components of each 3-step band of the wavefront, numbered parents first.

    Attributes:
        ids: The shell of each voxel.
        parents: The parent of each shell; a root is its own parent.
        sizes: The voxel count of each shell.
        centroids: The centre `[shell, 3]` of each, in millimetres.
    """

    ids: np.ndarray
    parents: np.ndarray
    sizes: np.ndarray
    centroids: np.ndarray

    @classmethod
    def from_wavefront(
        cls, shape: tuple[int, ...], indices: np.ndarray, parents: np.ndarray, steps: np.ndarray
    ) -> _ShellTree:
        coordinates = np.array(np.unravel_index(indices, shape))
        coordinates -= coordinates.min(axis=1, keepdims=True)
        bands = np.zeros(coordinates.max(axis=1) + 1, np.uint8)
        bands[*coordinates] = 1 + steps // _SHELL_STEP_COUNT % 3  # adjacent bands differ
        labels = cc3d.connected_components(bands, connectivity=26)[*coordinates]
        _, first_voxels, ids = np.unique(labels, return_index=True, return_inverse=True)
        ids = first_voxels.argsort().argsort()[ids]
        sizes = np.bincount(ids)
        centroids = np.column_stack([np.bincount(ids, axis) / sizes for axis in coordinates])
        return cls(ids, ids[parents[np.sort(first_voxels)]], sizes, centroids)

    def prune_leaks(self, is_central: np.ndarray) -> np.ndarray:
        """Return which shells to keep. Airways taper, so a sudden widening is a leak."""
        is_kept, narrowest = np.ones(len(self.sizes), bool), self.sizes.copy()
        for shell, parent in enumerate(self.parents):
            if not is_central[shell]:
                limit = _LEAK_RATIO * narrowest[parent] + _LEAK_ALLOWANCE
                is_kept[shell] = is_kept[parent] and self.sizes[shell] <= limit
                narrowest[shell] = min(narrowest[parent], self.sizes[shell])
        return is_kept

    def count_branches(self, is_kept: np.ndarray) -> tuple[int, np.ndarray]:
        """Return the number of branches, and which shells precede the first bifurcation."""
        shells, depths = self._compute_depths(is_kept)
        long_shells = shells[depths[shells] >= _MIN_BRANCH_SHELL_COUNT]
        child_counts = np.bincount(self.parents[long_shells], minlength=len(self.parents))
        is_trachea = is_kept.copy()
        for shell in shells:
            is_trachea[shell] = (
                is_trachea[self.parents[shell]] and child_counts[self.parents[shell]] < 2
            )
        return 1 + int(child_counts[child_counts > 1].sum()), is_trachea

    def measure_right_main_bronchus(self, is_kept: np.ndarray) -> float | None:
        """Return the millimetres from the carina to the next bifurcation on the right."""
        shells, depths = self._compute_depths(is_kept)
        lobar_shells = shells[depths[shells] >= _MIN_LOBAR_SHELL_COUNT]
        shell, bifurcations = depths.argmax(), []
        while (children := lobar_shells[self.parents[lobar_shells] == shell]).size:
            if len(children) > 1:
                bifurcations.append(self.centroids[shell])
            if len(bifurcations) == 2:
                return float(np.linalg.norm(bifurcations[1] - bifurcations[0]))
            shell = children[self.centroids[children, 2].argmin()]
        return None

    def _compute_depths(self, is_kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the kept shells that have a parent, and each shell's longest path to a leaf."""
        shells = np.flatnonzero(is_kept & (self.parents != np.arange(len(self.parents))))
        parents, depths = self.parents.tolist(), [1] * len(self.parents)
        for shell in shells[::-1].tolist():
            depths[parents[shell]] = max(depths[parents[shell]], depths[shell] + 1)
        return shells, np.array(depths)


def _measure_trachea_diameter(indices: np.ndarray, shape: tuple[int, ...]) -> float | None:
    """Return the median area-equivalent diameter in millimetres, perpendicular to the axis."""
    slice_indices, *in_plane = np.unravel_index(indices, shape)
    areas_mm2 = np.bincount(slice_indices)
    used = np.flatnonzero(areas_mm2)[_CARINA_CLEARANCE_MM:-_RIM_STEP_COUNT]
    if len(used) < _MIN_TRACHEA_LENGTH_MM:
        return None
    centroids = [np.bincount(slice_indices, axis)[used] / areas_mm2[used] for axis in in_plane]
    slopes = np.polyfit(used, np.transpose(centroids), 1)[0]
    area_mm2 = np.median(areas_mm2[used]) / np.sqrt(1 + slopes @ slopes)
    return float(2 * np.sqrt(area_mm2 / np.pi))
