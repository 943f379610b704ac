"""Migrates comparison.json."""

from emtn.storage.serialization import Document


def _migrate_format_1(comparison: Document) -> Document:
    """Add `opacity_percent`. In format 1, the infection rate included every lesion."""
    keys = ("earlier", "later", "change")
    return comparison | {key: _add_opacity(comparison[key]) for key in keys}


def _add_opacity(region: Document) -> Document:
    subregions = {
        group: {key: _add_opacity(subregion) for key, subregion in region[group].items()}
        for group in ("sides", "lobes")
        if region.get(group)
    }
    return region | subregions | {"opacity_percent": region["infection_rate_percent"]}


MIGRATIONS = (_migrate_format_1,)
