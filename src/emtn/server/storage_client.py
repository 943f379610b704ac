"""C-STORE of one file, with timeouts that tolerate a slow link and detect a stalled peer."""

import socket
import zlib
from enum import Enum, auto
from pathlib import Path
from typing import Any

from pydicom import uid
from pydicom.errors import InvalidDicomError
from pydicom.filereader import read_file_meta_info
from pynetdicom import AE, _config, evt
from pynetdicom.status import code_to_category

from emtn.core.errors import EmtnError
from emtn.outputs.dicom.encoding import transcode_file
from emtn.server.settings import AE_TITLE, Destination

_CONNECTION_TIMEOUT_SECONDS = 10
_MIN_BYTES_PER_SECOND = 50_000  # extends the response timeout in proportion to the file size
_SEND_BUFFER_BYTES = 256 * 1024  # small, so that a write blocks soon after the peer stops reading
_UNCOMPRESSED_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)

# C-STORE statuses (PS3.4 table B.2-1 and PS3.7 annex C).
_DUPLICATE_INSTANCE = 0x0111
_PROCESSING_FAILURE = 0x0110
_RESOURCE_LIMITATION = 0x0213
_OUT_OF_RESOURCES = range(0xA700, 0xA800)


class FailureType(Enum):
    """Why a file was not stored, which determines how it is retried."""

    UNREACHABLE = auto()  # no association
    NO_RESPONSE = auto()  # a timeout, an abort or a closed connection
    OUT_OF_RESOURCES = auto()
    PROCESSING_FAILURE = auto()  # The status does not say whether the cause is temporary.
    REJECTED = auto()  # The same file would fail again.


class StoreError(EmtnError):
    """A failed attempt to store a file."""

    def __init__(self, failure_type: FailureType, message: str) -> None:
        super().__init__(message)
        self.failure_type = failure_type


def store_file(peer: Destination, path: Path, scratch_path: Path, timeout_seconds: float) -> None:
    """Send a DICOM file in an association of its own.

    A Segmentation is deflated if the peer accepts that, which makes it about 50 times smaller.

    Args:
        peer: The storage SCP.
        path: A file with explicit VRs.
        scratch_path: An unused path for the file in the negotiated transfer syntax.
        timeout_seconds: How long the peer may stop reading, or delay a response.

    Raises:
        StoreError: If the peer does not have the file afterward.
    """
    unreadable = StoreError(FailureType.REJECTED, f"{path.name} is missing or damaged")
    try:
        sop_class = read_file_meta_info(path).MediaStorageSOPClassUID
    except OSError, InvalidDicomError, AttributeError:
        raise unreadable from None
    syntaxes: tuple[uid.UID, ...] = _UNCOMPRESSED_SYNTAXES
    if sop_class == uid.SegmentationStorage:
        syntaxes = (uid.DeflatedExplicitVRLittleEndian, *syntaxes)
    association = _open_association(peer, sop_class, syntaxes, timeout_seconds)
    if not association.is_established:
        message = f"{peer.title} does not accept {path.name} ({sop_class.name})"
        raise StoreError(FailureType.REJECTED, message)
    try:
        accepted = {context.transfer_syntax[0] for context in association.accepted_contexts}
        syntax = next((syntax for syntax in syntaxes if syntax in accepted), None)
        if syntax is None:
            message = f"{peer.title} accepts no proposed transfer syntax for {path.name}"
            raise StoreError(FailureType.REJECTED, message)
        try:
            content = transcode_file(path, syntax)
        except OSError, InvalidDicomError, zlib.error:
            raise unreadable from None
        scratch_path.write_bytes(content)
        # pynetdicom's DIMSE timeout starts before the first byte is sent.
        association.dimse_timeout = timeout_seconds + len(content) / _MIN_BYTES_PER_SECOND
        _config.STORE_SEND_CHUNKED_DATASET = True  # Sends the file without decoding its text.
        try:
            status = association.send_c_store(scratch_path).get("Status")
        except RuntimeError:  # The association has ended.
            status = None
    finally:
        association.release()
    if status is None:
        raise StoreError(FailureType.NO_RESPONSE, f"{peer.title} did not respond to {path.name}")
    if failure_type := classify_status(status):
        raise StoreError(failure_type, f"{peer.title} returned status {status:04X} for {path.name}")


def classify_status(status: int) -> FailureType | None:
    """Return the failure type of a C-STORE status, or None if the peer has the object.

    A duplicate counts as stored: different content never has the same SOP Instance UID.
    """
    if status == _DUPLICATE_INSTANCE or code_to_category(status) in ("Success", "Warning"):
        return None
    if status == _RESOURCE_LIMITATION or status in _OUT_OF_RESOURCES:
        return FailureType.OUT_OF_RESOURCES
    return FailureType.PROCESSING_FAILURE if status == _PROCESSING_FAILURE else FailureType.REJECTED


def preserve_dimse_responses(association: Any) -> None:
    """Stop pynetdicom's reactor thread from consuming responses on a send-only association.

    Under load that thread can dequeue a response, so that the sender times out and sends again.
    """
    get_message = association.dimse.get_msg
    association.dimse.get_msg = lambda block=False: get_message(block) if block else (None, None)


def _open_association(
    peer: Destination, sop_class: uid.UID, syntaxes: tuple[uid.UID, ...], timeout_seconds: float
) -> Any:
    """Return the association. It is not established if the peer rejected every context."""

    def configure_socket(event: Any) -> None:
        connection = event.assoc.dul.socket.socket
        connection.settimeout(timeout_seconds)  # Applies to each write, so slow progress is enough.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    entity = AE(AE_TITLE)
    entity.connection_timeout = _CONNECTION_TIMEOUT_SECONDS
    entity.acse_timeout = timeout_seconds
    # Only received data resets this timeout, so a long send would exceed it.
    entity.network_timeout = None
    for syntax in syntaxes:
        entity.add_requested_context(sop_class, syntax)
    handlers: Any = [(evt.EVT_CONN_OPEN, configure_socket)]
    unreachable = StoreError(FailureType.UNREACHABLE, f"{peer.title} cannot be reached")
    try:
        association = entity.associate(
            peer.host, peer.port, ae_title=peer.title, evt_handlers=handlers
        )
    except OSError:  # The host name does not resolve.
        raise unreachable from None
    if association.is_rejected:
        message = f"{peer.title} rejects the association; check that it allows the AE {AE_TITLE}"
        raise StoreError(FailureType.UNREACHABLE, message)
    if not association.is_established and not association.rejected_contexts:
        raise unreachable
    preserve_dimse_responses(association)
    return association
