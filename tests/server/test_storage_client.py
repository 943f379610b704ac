"""C-STORE against slow, stalled and restrictive receivers on loopback."""

import socket
import threading
import time
from contextlib import contextmanager, suppress

import pydicom
import pytest
from builders import build_slice_datasets
from pydicom import uid
from pynetdicom import AE
from server.harness import Pacs

from emtn.server.settings import Destination
from emtn.server.storage_client import (
    FailureType,
    StoreError,
    classify_status,
    preserve_dimse_responses,
    store_file,
)

PIXEL_BYTE_COUNT = 3_000_000
ISO_2022_IR_58_NAME = b"Zhang^XiaoDong=\x1b$)A\xd5\xc5^\x1b$)A\xd0\xa1\xb6\xab="


@pytest.fixture
def send_seg(small_chest, tmp_path):
    """A function that sends a large, compressible object to a port."""
    dataset = build_slice_datasets(small_chest, SOPClassUID=uid.SegmentationStorage)[0]
    dataset.SpecificCharacterSet = ["", "ISO 2022 IR 58"]
    dataset.PatientName, dataset.PixelData = ISO_2022_IR_58_NAME, bytes(PIXEL_BYTE_COUNT)
    dataset.save_as(path := tmp_path / "seg.dcm", enforce_file_format=True)

    def send_file(port, timeout_seconds=30):
        peer = Destination("PACS", "127.0.0.1", port)
        store_file(peer, path, tmp_path / "scratch", timeout_seconds)
        return pydicom.dcmread(path)

    return send_file


@contextmanager
def run_proxy(target_port, bytes_per_second, max_bytes=float("inf")):
    """Forward one connection at a limited rate, and stop reading after `max_bytes`."""

    def forward_bytes(source, target):
        byte_count = 0
        with suppress(OSError):
            while byte_count < max_bytes and (chunk := source.recv(2**16)):
                target.sendall(chunk)
                byte_count += len(chunk)
                time.sleep(len(chunk) / bytes_per_second)

    def accept_connection():
        connections.append(listener.accept()[0])
        threading.Thread(target=forward_bytes, args=connections, daemon=True).start()
        forward_bytes(*connections[::-1])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connections = [socket.create_connection(("127.0.0.1", target_port))]
        threading.Thread(target=accept_connection, daemon=True).start()
        try:
            yield listener.getsockname()[1]
        finally:
            for connection in connections:
                with connection, suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    "syntaxes",
    [
        [uid.ImplicitVRLittleEndian],
        [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian],
        [uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian],
    ],
)
def test_best_transfer_syntax_is_used_and_preserves_bytes(send_seg, syntaxes):
    with Pacs(syntaxes) as pacs:
        source = send_seg(pacs.port)
    (stored,) = pacs.stored
    assert stored.file_meta.TransferSyntaxUID == syntaxes[-1]
    assert b"\xd0\xa1\xb6\xab" in source.get_item("PatientName").value
    for keyword in ("PatientName", "PixelData"):
        assert stored.get_item(keyword).value == source.get_item(keyword).value


@pytest.mark.slow
def test_transfer_may_take_longer_than_timeout(send_seg):
    with Pacs([uid.ExplicitVRLittleEndian]) as pacs, run_proxy(pacs.port, 500_000) as port:
        send_seg(port, timeout_seconds=3)
    assert [len(dataset.PixelData) for dataset in pacs.stored] == [PIXEL_BYTE_COUNT]


@pytest.mark.slow
def test_receiver_that_stops_reading_times_out(send_seg):
    with Pacs([uid.ExplicitVRLittleEndian]) as pacs, run_proxy(pacs.port, 1e9, 10**5) as port:
        start = time.monotonic()
        with pytest.raises(StoreError) as error:
            send_seg(port, timeout_seconds=2)
    assert error.value.failure_type is FailureType.NO_RESPONSE
    assert time.monotonic() - start < 45  # The response timeout of this file is 62 s.


def test_unsupported_sop_class_is_a_rejection(send_seg):
    with Pacs(sop_classes=[uid.CTImageStorage]) as pacs, pytest.raises(StoreError) as error:
        send_seg(pacs.port)
    assert error.value.failure_type is FailureType.REJECTED


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ((0x0000, 0x0111, 0x0107, 0xB000, 0xB006, 0xB007), None),
        ((0xA700, 0xA7FF, 0x0213), FailureType.OUT_OF_RESOURCES),
        ((0x0110,), FailureType.PROCESSING_FAILURE),
        ((0x0117, 0x0122, 0x0124, 0x0211, 0xA900, 0xC000, 0xC211, 0x1234), FailureType.REJECTED),
    ],
)
def test_status_classification(statuses, expected):
    assert {classify_status(status) for status in statuses} == {expected}


def test_response_reaches_sender_that_is_slower_than_reactor(small_chest):
    image = build_slice_datasets(small_chest)[0]
    image.SOPClassUID = uid.SecondaryCaptureImageStorage
    entity = AE()
    entity.dimse_timeout = 5
    entity.add_requested_context(image.SOPClassUID, image.file_meta.TransferSyntaxUID)
    with Pacs() as pacs:
        association = entity.associate("127.0.0.1", pacs.port)
        preserve_dimse_responses(association)
        # As under load: the reactor runs while it is marked as paused, and the sender is delayed.
        association._reactor_checkpoint.wait = lambda: time.sleep(0.01)
        send_message = association.dimse.send_msg
        association.dimse.send_msg = lambda *message: (send_message(*message), time.sleep(0.3))
        status = association.send_c_store(image).get("Status")
        association.abort()
    assert status == 0
