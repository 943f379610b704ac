import os
from pathlib import Path

import numpy as np
import pytest

from emtn import Notice
from emtn.core.diagnosis_classes import DiagnosisClass
from emtn.core.files import compute_digest, write_atomically, write_bytes


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (("p1",), "4cfa72b1b6ee8d66"),
        (('Müller\'s "scan"\n', None, True, -3, 0.1, 1e-7, b"\0\xff'"), "8251c07b29767166"),
        (([("a", 1)], {"k": [(), (2,)]}), "5f06d621fc40718e"),
    ],
)
def test_digest_equals_the_value_that_earlier_releases_stored(parts, expected):
    assert compute_digest(*parts) == expected


def test_digest_does_not_depend_on_a_class_name():
    assert compute_digest(DiagnosisClass.NORMAL, np.float64(0.5)) == compute_digest("normal", 0.5)


@pytest.mark.parametrize("value", [Path("scan"), Notice("code", "text"), np.zeros(2), {1}])
def test_digest_rejects_a_type_without_a_literal(value):
    with pytest.raises(TypeError, match=type(value).__name__):
        compute_digest([value])


def test_failed_atomic_write_leaves_only_the_old_file(tmp_path):
    write_bytes(path := tmp_path / "file", b"old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(b"new")
        raise KeyboardInterrupt
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_durable_write_syncs_the_file_and_then_its_directory(tmp_path, monkeypatch):
    inodes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: inodes.append(os.fstat(descriptor).st_ino))
    write_bytes(path := tmp_path / "file", b"content", durable=True)
    assert inodes == [path.stat().st_ino, tmp_path.stat().st_ino]
