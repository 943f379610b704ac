"""The store and the queue, without a network or a model."""

import os
import shutil
import time
from dataclasses import replace

import pytest
from builders import build_slice_datasets, save_datasets
from faults import inject_fault_at_each_step

from emtn import InputError
from emtn.io.identity import Identity
from emtn.server.entry import Patient, Stage, Summary
from emtn.server.errors import DiskFullError, QueueFullError
from emtn.server.images import ReceivedImage, Transfer
from emtn.server.jobs import ServerJobResult
from emtn.server.settings import Settings
from emtn.server.worklist import Worklist

SUMMARY = Summary("seed", ("result.json",), (), {}, (), (), source_series=("series",))
DONE = ServerJobResult(Stage.DONE, summary=SUMMARY, files_to_send=("seg.dcm", "sr.dcm"))
FORMAT_1_ENTRY = """{"format_version": 1, "id": "a1", "source": "dicom", "stage": "done",
    "first_received": 1.5, "last_received": 2.5, "patient": {"name": "A, B", "key": "digest"},
    "summary": {"seed": "s", "outputs": ["result.json"], "pictures": ["a.jpg"], "doubts": ["flag"],
    "figures": {"severity": "mild"}, "messages": []}, "unsent": ["sr.dcm"], "unconfirmed": ["x"]}"""


def open_worklist(directory, **values):
    defaults = {"directory": directory, "token": "t", "idle_timeout_seconds": 0}
    return Worklist(Settings(**defaults | values))


def build_image(key, study_uid="a", *, is_ct=True, series="series", frame="frame", **tags):
    tags = {"patient_id": "4711", "name": "Secret", "study_uid": study_uid} | tags
    return ReceivedImage(
        identity=Identity.from_values(**tags),
        patient=Patient(tags["name"], tags["patient_id"]),
        frame_key=frame,
        series_key=series,
        instance_key=str(key),
        is_ct=is_ct,
        content=b"pixels",
    )


def receive_images(worklist, *images, released=True):
    transfer = Transfer()
    for image in images:
        worklist.add_image(transfer, image)
    worklist.end_transfer(transfer, released=released)


def finish_analysis(worklist, entry=None, outcome=DONE):
    """Finish the analysis of `entry`, or of the next queued scan."""
    entry = entry or worklist.start_next_analysis(0)
    with worklist.reserve_scratch_path() as directory:
        directory.mkdir()
        (directory / "result.json").write_text("complete")
        return worklist.finish_analysis(entry.id, outcome, directory)


@pytest.fixture
def worklist(tmp_path):
    return open_worklist(tmp_path)


def test_study_is_not_analysed_while_its_association_is_open(worklist):
    worklist.add_image(Transfer(), build_image(1))
    assert worklist.start_next_analysis(0) is None


def test_open_association_does_not_block_its_earlier_study(worklist):
    worklist.add_image(transfer := Transfer(), build_image(1))
    worklist.add_image(transfer, build_image(1, "b"))
    earlier = worklist.start_next_analysis(0)
    assert (earlier.identity.study_uid, earlier.unconfirmed_series) == ("a", ("series",))
    finish_analysis(worklist, earlier, ServerJobResult(Stage.INCOMPLETE, "interrupted"))
    worklist.end_transfer(transfer, released=True)
    entries = [worklist.start_next_analysis(0) for _ in range(2)]
    assert [(e.identity.study_uid, e.unconfirmed_series) for e in entries] == [("a", ()), ("b", ())]


def test_interrupted_transfer_has_extended_timeout_after_restart(worklist, tmp_path, monkeypatch):
    receive_images(worklist, build_image(1, "aborted"), released=False)
    receive_images(worklist, build_image(1, "released"))
    worklist.add_image(Transfer(), build_image(1, "killed"))
    worklist.close()
    worklist, start = open_worklist(tmp_path, idle_timeout_seconds=10), time.monotonic()

    def list_due_studies(seconds):
        monkeypatch.setattr(time, "monotonic", lambda: start + seconds)
        return {e.identity.study_uid for e in iter(lambda: worklist.start_next_analysis(0), None)}

    expected = [set(), {"released"}, set(), {"aborted", "killed"}]
    assert [list_due_studies(seconds) for seconds in (9, 11, 39, 41)] == expected


def test_analysis_is_discarded_if_an_image_arrives(worklist):
    receive_images(worklist, build_image(1))
    entry = worklist.start_next_analysis(0)
    receive_images(worklist, build_image(2))
    assert not finish_analysis(worklist, entry)
    assert worklist.start_next_analysis(0).image_count == 2


def test_analysis_is_discarded_if_the_scan_is_deleted(worklist, tmp_path):
    receive_images(worklist, build_image(1))
    worklist.delete_scan((entry := worklist.start_next_analysis(0)).id)
    assert not finish_analysis(worklist, entry)
    assert not any(tmp_path.glob("sc*/*"))


def test_only_a_different_result_is_sent_again(worklist):
    receive_images(worklist, build_image(1))
    finish_analysis(worklist)
    (snapshot,) = worklist.list_entries()
    receive_images(worklist, build_image("dose report", is_ct=False))
    assert worklist.is_result_current(snapshot)
    receive_images(worklist, build_image(2))
    assert not worklist.is_result_current(snapshot)
    worklist.record_delivery(snapshot, "seg.dcm", None)
    finish_analysis(worklist)
    assert worklist.get_entry(snapshot.id).unsent == ("sr.dcm",)
    receive_images(worklist, build_image(3))
    finish_analysis(worklist, outcome=replace(DONE, summary=replace(SUMMARY, seed="2")))
    worklist.record_delivery(snapshot, "sr.dcm", None)
    assert worklist.get_entry(snapshot.id).unsent == ("seg.dcm", "sr.dcm")


@pytest.mark.parametrize("stage", [Stage.FAILED, Stage.INCOMPLETE, Stage.SKIPPED])
@pytest.mark.parametrize("series", ["series", "other"])
def test_late_images_withdraw_a_result_only_of_their_own_series(worklist, series, stage):
    receive_images(worklist, build_image(1))
    finish_analysis(worklist)
    receive_images(worklist, build_image(2, series=series))
    finish_analysis(worklist, outcome=ServerJobResult(stage, "cause"))
    (entry,) = worklist.list_entries()
    expected = (Stage.DONE, None, "cause") if series == "other" else (stage, "cause", None)
    assert (entry.stage, entry.error, entry.late_error) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Smith", ("Smith", ("Secret",))),
        ("SECRET", ("SECRET", ())),
        ("", ("Secret", ())),
        ("Anonymous", ("Secret", ())),
    ],
)
def test_later_name_is_stored_as_correction(worklist, tmp_path, name, expected):
    receive_images(worklist, build_image(1), build_image(2, name=name, is_ct=False))
    worklist.close()
    (entry,) = open_worklist(tmp_path).list_entries()
    assert (entry.patient.name, entry.previous_names) == expected


@pytest.mark.parametrize(
    ("tags", "entry_count"),
    [
        ({}, 1),
        ({"sex": ""}, 1),
        ({"frame": "other", "is_ct": False}, 1),
        ({"sex": "M"}, 2),
        ({"age": "070Y"}, 2),
        ({"study_date": "20200304"}, 2),
        ({"frame": "other"}, 2),
    ],
)
def test_any_evidence_separates_anonymous_patients(worklist, tags, entry_count):
    common = {"patient_id": "DEIDENTIFIED", "name": "", "sex": "F", "age": "031Y"}
    common["study_date"] = "20200505"
    receive_images(worklist, build_image(1, **common))
    receive_images(worklist, build_image(2, series="other", **common | tags))
    receive_images(worklist, build_image(3, **common))
    entries = worklist.list_entries()
    assert (len(entries), entries[-1].image_count) == (entry_count, 4 - entry_count)


def test_identified_study_may_have_several_frames_of_reference(worklist):
    receive_images(worklist, build_image(1))
    receive_images(worklist, build_image(2, series="other", frame="other"))
    assert len(worklist.list_entries()) == 1


def test_images_expire_only_after_their_analysis(tmp_path, monkeypatch):
    worklist, now = open_worklist(tmp_path, keep_days=2), time.time()
    receive_images(worklist, build_image(1, "done"), build_image(1, "pending"))
    finish_analysis(worklist, done := worklist.start_next_analysis(0))
    for days, image_count in ((1.9, 2), (2.1, 1)):
        monkeypatch.setattr(time, "time", lambda days=days: now + days * 86400)
        worklist.delete_expired_images()
        assert len(list(tmp_path.rglob("*.dcm"))) == image_count
    worklist.close()
    worklist = open_worklist(tmp_path)
    receive_images(worklist, build_image("late", "done"))
    assert len(worklist.list_entries()) == 3
    assert worklist.list_outputs(worklist.get_entry(done.id)) == ["result.json"]


def test_full_queue_accepts_only_images_of_known_studies(tmp_path):
    worklist = open_worklist(tmp_path, max_queue=1)
    receive_images(worklist, build_image(1), build_image(2))
    with pytest.raises(QueueFullError):
        receive_images(worklist, build_image(1, "b"))


def test_full_disk_rejects_images_of_known_studies(worklist):
    receive_images(worklist, build_image(1))
    worklist.settings = replace(worklist.settings, min_free_mb=10**12)
    with pytest.raises(DiskFullError):
        receive_images(worklist, build_image(2))


def test_image_is_flushed_before_and_after_its_rename(worklist, tmp_path, monkeypatch):
    inodes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: inodes.append(os.fstat(descriptor).st_ino))
    worklist.add_image(Transfer(), build_image(1))
    (path,) = tmp_path.rglob("1.dcm")
    expected = [path, path.parent.with_name("entry"), *path.parents[:3]]
    assert {item.stat().st_ino for item in expected} <= set(inodes)
    assert inodes[-1] == path.parent.stat().st_ino


@pytest.mark.parametrize("fault", ["kill", "full", "error"])
def test_fault_at_any_step_loses_no_acknowledged_image(tmp_path, fault):
    directory, state = tmp_path / "worklist", {}

    def reset_state():
        shutil.rmtree(directory, ignore_errors=True)
        state.update(worklist=open_worklist(directory), acknowledged=set())

    def process_images():
        worklist = state["worklist"]
        for key in ("1", "2"):
            receive_images(worklist, build_image(key))
            state["acknowledged"].add(key)
            finish_analysis(worklist)
            worklist.record_delivery(worklist.list_entries()[0], "seg.dcm", None)

    for _ in inject_fault_at_each_step(process_images, directory, fault, prepare=reset_state):
        state["worklist"].close()
        worklist = open_worklist(directory)
        paths = list(directory.rglob("*.dcm"))
        assert {path.stem for path in paths} >= state["acknowledged"]
        assert all(path.read_bytes() == b"pixels" for path in paths)
        assert len(worklist.list_entries()) == len(list(directory.glob("scans/*"))) <= 1
        for entry in worklist.list_entries():
            if entry.stage is Stage.DONE:
                assert entry.image_count == len(paths)
                result_path = worklist.get_result_directory(entry) / "result.json"
                assert result_path.read_text() == "complete"
                assert {*entry.sent, *entry.unsent} == set(DONE.files_to_send)
            else:
                assert worklist.start_next_analysis(0).id == entry.id
        worklist.close()


def test_directory_becomes_private(tmp_path):
    (directory := tmp_path / "worklist").mkdir(mode=0o755)
    open_worklist(directory).close()
    assert directory.stat().st_mode & 0o777 == 0o700


def test_second_server_is_rejected(worklist, tmp_path):
    with pytest.raises(InputError, match="another `emtn serve`"):
        open_worklist(tmp_path)


def test_directory_with_other_files_is_rejected(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="contains other files"):
        open_worklist(tmp_path)


def write_entry(directory, content):
    open_worklist(directory).close()
    (path := directory / "scans/a1/entry").parent.mkdir()
    path.write_text(content)
    return path


def test_format_1_entry_is_migrated(tmp_path):
    write_entry(tmp_path, FORMAT_1_ENTRY)
    (entry,) = open_worklist(tmp_path).list_entries()
    assert (entry.stage, entry.unsent, entry.unconfirmed_series) == (
        Stage.DONE,
        ("sr.dcm",),
        ("x",),
    )
    assert entry.patient == Patient("A, B", id_digest="digest")
    assert (entry.summary.thumbnails, entry.summary.qc_flags) == (("a.jpg",), ("flag",))
    assert entry.summary.columns["severity"] == "mild"


def test_format_1_study_receives_further_images(small_chest, tmp_path):
    first, second = build_slice_datasets(small_chest)[:2]
    save_datasets([first], write_entry(tmp_path, FORMAT_1_ENTRY).with_name("images"))
    worklist = open_worklist(tmp_path)
    receive_images(worklist, ReceivedImage.from_header(second, b"pixels"))
    assert [(entry.id, entry.stage) for entry in worklist.list_entries()] == [("a1", "receiving")]


def test_damaged_entry_is_ignored_and_preserved(tmp_path):
    path = write_entry(tmp_path, FORMAT_1_ENTRY[:50])
    assert open_worklist(tmp_path).list_entries() == []
    assert path.read_text() == FORMAT_1_ENTRY[:50]
