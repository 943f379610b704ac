"""Density, lesions and distribution on two cuboid lungs with known measurements."""

from dataclasses import asdict, replace
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import kurtosis, skew

from emtn.core.findings import MASS
from emtn.core.geometry import ImageGeometry
from emtn.core.label_map import LabelMap
from emtn.core.scan import Acquisition, Scan
from emtn.core.tissues import TISSUES
from emtn.measurements.coarse_grid import CoarseGrid
from emtn.measurements.density import DensitySettings, measure_density
from emtn.measurements.distribution import measure_distribution
from emtn.measurements.label_maps import defer_label_map
from emtn.measurements.lesion_labeling import label_lesions
from emtn.measurements.lesion_statistics import LesionStatistics
from emtn.measurements.lesions import describe_lesions, measure_lesions
from emtn.measurements.quantification import compute_histogram
from emtn.measurements.regions import SIDE_VALUES, Regions


class Phantom:
    """Each lung is 90 mm high, 120 deep and 80 wide. Positions are in mm (z, y, x)."""

    def __init__(self, slice_spacing=2.0, pixel_spacing=1.0):
        spacing = slice_spacing, pixel_spacing, pixel_spacing
        shape = tuple(round(mm / size) for mm, size in zip((110, 140, 220), spacing, strict=True))
        self.grid = ImageGeometry(shape, np.diag([*spacing[::-1], 1]))
        indices = np.indices(shape, sparse=True)
        self.z, self.y, self.x = ((n + 0.5) * s for n, s in zip(indices, spacing, strict=True))
        lung = (abs(self.z - 55) < 45) & (abs(self.y - 70) < 60)
        self.mask = (lung & (abs(abs(self.x - 110) - 60) < 40)).astype(np.uint8)
        self.hu = np.where(self.mask, -850, 40).astype(np.int16)

    def add_sphere(self, z, y, x, diameter, tissue=2, hu=-500):
        sphere = (self.z - z) ** 2 + (self.y - y) ** 2 + (self.x - x) ** 2 < diameter**2 / 4
        self.mask[sphere], self.hu[sphere] = tissue, hu
        return sphere

    def measure(self, *, mass=None, partly_covered=False, **scan_fields):
        grid = self.grid
        scan = replace(Scan(self.hu, grid, in_hu=True), **scan_fields)
        mask = LabelMap(self.mask, grid, TISSUES)
        coarse_grid = CoarseGrid.from_mask(mask, 1.0)
        midline = mask.axial.shape[2] / 2
        regions = Regions.from_sides(coarse_grid, midline, has_orientation=grid.has_orientation)
        actual, focal_ml = SimpleNamespace(lesions=[], density=None), np.zeros(5)
        masses = None if mass is None else LabelMap(mass.astype(np.uint8), grid, (MASS.segment,))
        if statistics := LesionStatistics.from_mask(scan, mask, coarse_grid, masses):
            slice_ml = ((mask.axial > 0).sum(axis=(1, 2)) * grid.voxel_ml)[coarse_grid.slices]
            labels = label_lesions(mask, coarse_grid, statistics)
            focal_ml = regions.sum_by_lobe(labels.get_focal_plane, labels.focal_slices, grid)
            actual.lesions = measure_lesions(scan, regions, labels, slice_ml.sum())
            classes = describe_lesions(actual.lesions)
            actual.lesion_map = defer_label_map(labels.get_plane, coarse_grid, grid, classes)
            actual.distribution = measure_distribution(
                grid, coarse_grid, statistics, slice_ml, partly_covered=partly_covered
            )
        actual.histogram = compute_histogram(scan, mask, regions, focal_ml)
        if scan.in_hu:
            settings = DensitySettings(laa_thresholds_hu=(-700,))
            actual.density = measure_density(actual.histogram, regions, np.zeros(5), settings)
        return actual


def test_density_ranges_are_inclusive():
    phantom = Phantom()
    # Each row of the right lung is 1/120 of it.
    rows = [-951] * 12 + [-950] * 6 + [-700] * 42 + [-699, -601] * 6 + [-600, -250] * 12
    phantom.hu[:, 10:130, :110] = np.array(rows + [-249] * 24)[:, None]
    density = phantom.measure(acquisition=Acquisition("B70f", 1.5)).density
    right, left = density.sides["right"], density.sides["left"]
    assert (right.laa950_percent, right.well_aerated_percent) == pytest.approx((10, 40))
    assert (right.haa_percent, right.perc15_hu) == pytest.approx((20, -950))
    assert (left.laa950_percent, left.well_aerated_percent) == pytest.approx((0, 100))
    assert (density.laa950_percent, density.perc15_hu) == pytest.approx((5, -850))
    assert (density.kernel, density.slice_thickness_mm, density.lobes) == ("B70f", 1.5, None)


@pytest.mark.parametrize("seed", range(3))
def test_measurements_equal_weighted_counts_with_nonuniform_spacing_and_extreme_hu(seed):
    phantom, rng = Phantom(5, 2), np.random.default_rng(seed)
    phantom.mask *= rng.integers(1, 4, phantom.mask.shape, np.uint8)
    phantom.hu = rng.normal(-600, 500, phantom.mask.shape).astype(np.int16)
    phantom.hu[5, 20, 20:22] = -32768, 32767
    steps = rng.integers(1, 4, len(phantom.mask) - 1)  # slices are missing
    positions = np.r_[0, 2.0 * steps.cumsum()]
    affine = np.diag([2, 2, np.diff(positions).mean(), 1])
    phantom.grid = ImageGeometry(phantom.mask.shape, affine, positions=positions)
    actual, lung = phantom.measure(), phantom.mask > 0
    ml = np.broadcast_to(phantom.grid.voxel_ml[:, None, None], lung.shape)
    assert ml.max() > 2 * ml.min()

    left = (phantom.mask == 3) & (phantom.x > 110)
    measurements = actual.histogram.measure_region(SIDE_VALUES["left"])
    assert measurements.volumes_ml["consolidation"] == pytest.approx(ml[left].sum())
    hu, weights, density = phantom.hu[lung].astype(int), ml[lung], actual.density
    assert actual.histogram.measure_region().mean_hu["lung"] == pytest.approx(
        np.average(hu, None, weights)
    )
    assert density.laa950_percent == pytest.approx(100 * np.average(hu < -950, None, weights))
    assert density.perc15_hu == np.percentile(hu, 15, weights=weights, method="inverted_cdf")
    counts = np.histogram(hu.clip(-1050, 149), density.histogram_edges_hu, weights=weights)[0]
    assert density.histogram_percent == pytest.approx(100 * counts / counts.sum())


@pytest.mark.parametrize(("slice_spacing", "pixel_spacing"), [(1.25, 0.7), (2, 1), (5, 1.5)])
def test_lesion_table_recovers_known_spheres(slice_spacing, pixel_spacing):
    phantom = Phantom(slice_spacing, pixel_spacing)
    large, small = phantom.add_sphere(40, 90, 170, 40), phantom.add_sphere(72.5, 40, 50, 16, 3, 20)
    phantom.add_sphere(27.5, 100, 50, 4)  # below the minimum lesion size
    first, second = phantom.measure(mass=small).lesions
    assert first.ml == pytest.approx(large.sum() * slice_spacing * pixel_spacing**2 / 1000)
    assert (first.ml, second.ml) == pytest.approx((33.51, 2.14), rel=0.08)
    assert (first.diameter_mm, second.diameter_mm) == pytest.approx((40, 16), abs=1)
    assert (first.mean_hu, second.mean_hu) == pytest.approx((-500, 20))
    assert (first.side, first.is_mostly_ggo, first.focal) == ("left", True, False)
    assert (second.side, second.is_mostly_ggo, second.focal) == ("right", False, True)
    centre = (np.array(first.centre_voxel) + 0.5) * (pixel_spacing, pixel_spacing, slice_spacing)
    assert centre == pytest.approx((170, 90, 40), abs=slice_spacing)
    assert first.slice == first.centre_voxel[2]


def test_halo_and_core_are_one_lesion():
    phantom = Phantom()
    phantom.add_sphere(55, 70, 50, 30), phantom.add_sphere(55, 70, 50, 26, 3, 0)
    (lesion,) = phantom.measure().lesions
    assert lesion.ggo_percent == pytest.approx(100 - 100 * (26 / 30) ** 3, abs=2)
    assert not lesion.is_mostly_ggo and lesion.focal is None


def test_centre_voxel_of_a_ring_is_on_the_ring():
    phantom = Phantom()
    phantom.add_sphere(55, 70, 170, 50), phantom.add_sphere(55, 70, 170, 30, 1)
    (ring,) = phantom.measure().lesions
    assert phantom.mask[ring.centre_voxel[::-1]] == 2


def test_component_on_one_thin_slice_is_not_a_lesion():
    phantom = Phantom(1, 1)
    phantom.mask[50, 60:67, 50:57] = 2
    assert phantom.measure().lesions == []


@pytest.mark.parametrize(
    ("centre_mm", "expected_zones"),
    [
        ((85, 110, 19), ("upper", "dorsal", "peripheral")),
        ((25, 45, 50), ("lower", "ventral", "central")),
        ((55, 55, 139), ("middle", "ventral", "central")),  # at the hilum
        ((55, 105, 139), ("middle", "dorsal", "peripheral")),  # beside the spine
    ],
)
def test_distribution_locates_one_sphere(centre_mm, expected_zones):
    phantom = Phantom()
    phantom.add_sphere(*centre_mm, 16)
    percents = asdict(phantom.measure().distribution)
    assert percents == pytest.approx(
        {k: 100 * (k.removesuffix("_percent") in expected_zones) for k in percents}
    )


def test_uniform_lesion_has_uniform_distribution():
    phantom = Phantom()
    phantom.mask *= 2
    percents = phantom.measure().distribution
    assert (percents.upper_percent, percents.dorsal_percent) == pytest.approx((100 / 3, 50))
    # The central part of a lung: 60 mm by 60 beside the mediastinum, and 20 by 40 beside the spine.
    assert percents.central_percent == pytest.approx(100 * (60 * 60 + 20 * 40) / (120 * 80), abs=3)


@pytest.fixture
def phantom_with_lesion():
    phantom = Phantom()
    phantom.add_sphere(55, 70, 50, 30)
    return phantom


def test_zones_are_null_with_partial_coverage(phantom_with_lesion):
    distribution = phantom_with_lesion.measure(partly_covered=True).distribution
    assert distribution.upper_percent is None and distribution.dorsal_percent is not None


def test_sides_and_halves_are_null_without_orientation(phantom_with_lesion):
    phantom_with_lesion.grid = ImageGeometry.from_spacing(phantom_with_lesion.mask.shape, (1, 1, 2))
    actual = phantom_with_lesion.measure()
    assert actual.density.sides is actual.lesions[0].side is None
    assert actual.distribution.dorsal_percent is None
    assert actual.distribution.central_percent == pytest.approx(100)


def test_volumes_and_density_are_null_without_spacing_and_hu(phantom_with_lesion):
    phantom_with_lesion.grid = ImageGeometry.from_spacing(phantom_with_lesion.mask.shape, None)
    actual = phantom_with_lesion.measure(in_hu=False, voxels=phantom_with_lesion.mask * 50)
    (lesion,) = actual.lesions
    assert actual.density is actual.distribution is None
    assert lesion.ml is lesion.diameter_mm is lesion.mean_hu is None
    assert lesion.percent_of_lung == pytest.approx(100 * 14.14 / 1728, rel=0.03)


@pytest.mark.parametrize("order", list(permutations(range(3)))[1:])
def test_measurements_are_invariant_to_axis_order(order):
    phantom = Phantom(2.5, 1.25)
    phantom.add_sphere(40, 90, 170, 40), phantom.add_sphere(72, 40, 30, 16, 3, 20)
    expected = phantom.measure()
    phantom.mask, phantom.hu = (
        a.transpose(order)[::-1, :, ::-1] for a in (phantom.mask, phantom.hu)
    )
    affine = phantom.grid.affine[:, [*(2 - axis for axis in order[::-1]), 3]] * [-1, 1, -1, 1]
    phantom.grid = ImageGeometry(phantom.mask.shape, affine)
    actual = phantom.measure()
    assert asdict(actual.distribution) == pytest.approx(asdict(expected.distribution))
    assert actual.density.histogram_percent == pytest.approx(expected.density.histogram_percent)
    for lesion, expected_lesion, tissue in zip(
        actual.lesions, expected.lesions, (2, 3), strict=True
    ):
        assert (lesion.ml, lesion.diameter_mm) == pytest.approx(
            (expected_lesion.ml, expected_lesion.diameter_mm)
        )
        assert (
            lesion.side == expected_lesion.side
            and phantom.mask[lesion.centre_voxel[::-1]] == tissue
        )
        assert lesion.slice == lesion.centre_voxel[::-1][phantom.grid.axial_axis]


@pytest.mark.parametrize("seed", range(3))
def test_densitometry_equals_scipy_on_the_voxels(seed):
    phantom, rng = Phantom(5, 2), np.random.default_rng(seed)
    phantom.hu = (rng.gamma(1.2, 200, phantom.mask.shape) - 1050).astype(np.int16)
    hu = phantom.hu[(phantom.mask > 0) & (phantom.x < 110)].astype(float)
    assert hu.max() > 500  # beyond the histogram's range
    density = phantom.measure().density.sides["right"]
    assert (density.skewness, density.kurtosis) == pytest.approx((skew(hu), kurtosis(hu)))
    assert density.mass_g == pytest.approx((hu / 1000 + 1).sum() * 0.02)
    actual = density.laa910_percent, density.laa856_percent, density.laa_percent["-700"]
    assert actual == pytest.approx([100 * (hu < limit).mean() for limit in (-910, -856, -700)])


def test_uniform_lung_has_no_skewness_or_kurtosis():
    density = Phantom(5, 2).measure().density
    assert density.skewness is density.kurtosis is None


@pytest.mark.parametrize("absent_side", ["right", "left"])
def test_absent_lung_has_no_density_despite_stray_voxels(absent_side):
    phantom = Phantom(5, 2)
    phantom.mask *= (phantom.x > 110) == (absent_side == "right")
    phantom.mask[10, 30:32, 20 if absent_side == "right" else 90] = 1
    sides = phantom.measure().density.sides
    assert [side for side, density in sides.items() if density is None] == [absent_side]


def test_diameter_is_the_longest_on_any_slice():
    phantom = Phantom(5, 1)
    phantom.mask[8, 50:80, 35:65] = 2  # the largest area, with a diagonal of 41 mm
    phantom.mask[9, 30:100, 48:52] = 2
    (lesion,) = phantom.measure().lesions
    assert (lesion.diameter_mm, lesion.slice) == (pytest.approx(70, abs=1), 9)


def test_diameter_accounts_for_anisotropic_pixels():
    phantom = Phantom(5, 1)
    phantom.grid = ImageGeometry(phantom.mask.shape, np.diag([0.5, 1, 5, 1]))
    phantom.mask[8, 30:70, 48:52] = 2
    assert phantom.measure().lesions[0].diameter_mm == pytest.approx(40, abs=1)


def test_solid_diameter_is_that_of_the_largest_core():
    phantom = Phantom()
    phantom.add_sphere(55, 70, 50, 60), phantom.add_sphere(55, 70, 170, 20)
    phantom.add_sphere(55, 55, 50, 16, 3, 0), phantom.add_sphere(55, 88, 50, 10, 3, 0)
    part_solid, pure_ggo = phantom.measure().lesions
    assert part_solid.solid_diameter_mm == pytest.approx(16, abs=1)
    assert pure_ggo.solid_diameter_mm == 0


@pytest.mark.parametrize("spacing", [(1.25, 0.7), (2, 1), (10, 2)])
@pytest.mark.parametrize("ggo_row_mm", [75, 84], ids=["touching", "4 mm apart"])
def test_mass_is_not_merged_with_adjacent_ggo(spacing, ggo_row_mm):
    phantom = Phantom(*spacing)
    phantom.add_sphere(55, ggo_row_mm, 50, 50)
    phantom.add_sphere(55, 40, 50, 30, 3, 20)
    mass = (phantom.mask == 3) & (phantom.x > 46)  # the model segments only part of it
    ggo, focal = phantom.measure(mass=mass).lesions
    assert (ggo.focal, focal.focal) == (False, True)
    assert focal.diameter_mm == pytest.approx(30, abs=2)


def test_mass_with_a_thin_halo_is_one_lesion_and_no_infection():
    phantom = Phantom()
    phantom.add_sphere(55, 70, 50, 36)
    actual = phantom.measure(mass=phantom.add_sphere(55, 70, 50, 30, 3, 20))
    (lesion,) = actual.lesions
    assert (lesion.diameter_mm, lesion.solid_diameter_mm) == pytest.approx((36, 30), abs=1)
    total = actual.histogram.measure_region()
    assert total.infection_rate_percent == 0
    assert total.opacity_percent == pytest.approx(lesion.percent_of_lung)


def test_small_mass_prediction_within_a_consolidation_is_not_focal():
    phantom = Phantom()
    mass = phantom.add_sphere(55, 70, 50, 20)
    phantom.add_sphere(55, 70, 50, 50, 3, 20)
    assert [lesion.focal for lesion in phantom.measure(mass=mass).lesions] == [False]


@pytest.mark.slow
def test_lesion_map_numbers_more_than_255_lesions_as_the_table():
    phantom = Phantom()
    phantom.mask[(phantom.z % 12 < 6) & (phantom.y % 14 < 6) & (phantom.x % 14 < 6)] *= 2
    actual = phantom.measure()
    assert len(actual.lesions) > 255
    lesion_map = actual.lesion_map
    np.testing.assert_array_equal(lesion_map.get_axial_slice(13), lesion_map.axial[13])
    volumes_ml = np.bincount(lesion_map.array.ravel())[1:] * 0.002
    assert volumes_ml == pytest.approx([lesion.ml for lesion in actual.lesions])
    centres = [lesion_map.array[lesion.centre_voxel[::-1]] for lesion in actual.lesions]
    assert centres == [segment.value for segment in lesion_map.classes]
