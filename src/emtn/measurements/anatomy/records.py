"""The stored measurements of airways, vessels and fissures, and the classes of their masks."""

from dataclasses import dataclass

from emtn.core.label_map import CodedConcept, SegmentDescription
from emtn.storage.serialization import Millilitres, Millimetres, Percent

AIRWAYS = SegmentDescription(
    "airways",
    "Airways",
    1,
    (245, 245, 245),
    CodedConcept("110726009", "SCT", "Trachea and bronchus"),
)
VESSELS = SegmentDescription(
    "vessels", "Vessels", 1, (255, 70, 90), CodedConcept("59820001", "SCT", "Blood vessel")
)


@dataclass(frozen=True, kw_only=True)
class AirwayMeasurements:
    """The lumen of the airway tree that is connected to the trachea."""

    volume_ml: Millilitres
    trachea_diameter_mm: Millimetres | None  # of a circle of equal area; None if out of view
    branch_count: int  # segments between bifurcations, the trachea included


@dataclass(frozen=True, kw_only=True)
class VesselVolume:
    """The arteries and veins within the lesion-free lung of one region."""

    volume_ml: Millilitres
    bv5_percent: Percent | None  # of that volume, in vessels under 5 mm² in cross-section


@dataclass(frozen=True, kw_only=True)
class VesselMeasurements(VesselVolume):
    """The vessels of both lungs. `lobes` is None without lobes, and None for an absent lobe."""

    lobes: dict[str, VesselVolume | None] | None


@dataclass(frozen=True, kw_only=True)
class FissureMeasurements:
    """The agreement between one lobe border and the fissure that is detected in the image."""

    visible_percent: Percent  # of the border, on a detected fissure
    missed_percent: Percent  # of the detected fissure, over 10 mm from every lobe border
