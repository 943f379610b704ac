"""The DICOM storage SCP: C-ECHO and C-STORE."""

import socket
import zlib
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from pydicom import Dataset, uid
from pydicom.filereader import read_dataset
from pynetdicom import AE, _config, evt
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.pdu_primitives import A_RELEASE

from emtn.io.dicom.headers import DicomFile
from emtn.io.dicom.pixels import get_unsupported_syntax_name
from emtn.outputs.dicom.origin import is_made_by_emtn
from emtn.server.errors import DiskFullError, QueueFullError, is_disk_full
from emtn.server.images import ReceivedImage, Transfer
from emtn.server.logs import logger
from emtn.server.settings import AE_TITLE
from emtn.server.worklist import Worklist

_SUCCESS, _OUT_OF_RESOURCES, _CANNOT_UNDERSTAND, _PROCESSING_FAILURE = 0, 0xA700, 0xC000, 0x0110
_UNKNOWN_CALLING_AE = (1, 1, 3)  # result, source and reason of A-ASSOCIATE-RJ
_VERIFICATION_SOP_CLASS = "1.2.840.10008.1.1"
_LAST_REQUIRED_TAG = 0x00200052  # FrameOfReferenceUID
_MAX_HEADER_BYTES = 32 * 2**20
_MAX_PDU_BYTES = 2**20
_MAX_ASSOCIATIONS = 32
_MAX_COMMENT_LENGTH = 64
_IDLE_TIMEOUT_SECONDS = 120


@dataclass
class _Connection:
    transfer: Transfer
    object_byte_count: int = 0  # received since the last complete object


class DicomNode:
    """Listens on `port` from construction until `close`."""

    def __init__(self, worklist: Worklist) -> None:
        self._worklist, self._settings = worklist, worklist.settings
        self._connections: WeakKeyDictionary[Association, _Connection] = WeakKeyDictionary()
        # A PACS sends entire studies, and abandons one if a vendor's private object is rejected.
        _config.UNRESTRICTED_STORAGE_SERVICE = True
        self._entity = AE(AE_TITLE)
        self._entity.add_supported_context(_VERIFICATION_SOP_CLASS)
        self._entity.require_called_aet = True
        self._entity.maximum_associations = _MAX_ASSOCIATIONS
        self._entity.maximum_pdu_size = _MAX_PDU_BYTES
        self._entity.network_timeout = _IDLE_TIMEOUT_SECONDS
        handlers: Any = [
            (evt.EVT_CONN_OPEN, self._handle_connection),
            (evt.EVT_REQUESTED, self._handle_association_request),
            (evt.EVT_REJECTED, self._handle_rejection),
            (evt.EVT_DATA_RECV, self._handle_data),
            (evt.EVT_C_STORE, self._handle_store),
            (evt.EVT_ACSE_RECV, self._handle_acse_message),
            (evt.EVT_ABORTED, self._handle_disconnection),
            (evt.EVT_CONN_CLOSE, self._handle_disconnection),
        ]
        assert self._settings.dicom_port is not None
        address = (self._settings.dicom_host, self._settings.dicom_port)
        server: Any = self._entity.start_server(address, block=False, evt_handlers=handlers)
        self.port: int = server.server_address[1]

    def close(self) -> None:
        """Stop listening, and abort the open associations."""
        self._entity.shutdown()

    def _handle_connection(self, event: Any) -> None:
        self._connections[event.assoc] = _Connection(Transfer())
        peer_socket = event.assoc.dul.socket.socket
        peer_socket.settimeout(_IDLE_TIMEOUT_SECONDS)  # for a sender that stops within a PDU
        peer_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _handle_association_request(self, event: Any) -> None:
        peer, senders = event.assoc.requestor, self._settings.senders
        title = peer.primitive.calling_ae_title.strip()
        if senders and not any(sender.matches(title, peer.address) for sender in senders):
            logger.warning("Rejected %r at %s, which --allow does not list", title, peer.address)
            event.assoc.acse.send_reject(*_UNKNOWN_CALLING_AE)
            event.assoc.kill()
            return
        # The first syntax is accepted. Keeping the sender's order avoids a lossy conversion.
        for context in peer.primitive.presentation_context_definition_list:
            context.transfer_syntax = sorted(context.transfer_syntax, key=_is_unsupported)

    def _handle_rejection(self, event: Event) -> None:
        logger.warning(
            "Rejected %s: the called AE title is not %s, or %d associations are open",
            *(event.assoc.requestor.address, AE_TITLE, _MAX_ASSOCIATIONS),
        )

    def _handle_data(self, event: Any) -> None:
        """Enforce the upload size limit, because each object is buffered in memory."""
        connection = self._connections[event.assoc]
        connection.object_byte_count += len(event.data)
        if connection.object_byte_count > self._settings.max_upload_bytes:
            _record_rejection(connection, f"it exceeds --max-upload {self._settings.max_upload_mb}")
            event.assoc.dul.socket.close()

    def _handle_store(self, event: Event) -> int | Dataset:
        connection = self._connections[event.assoc]
        connection.object_byte_count = 0
        try:
            image = _read_image(event)
        except Exception:  # The exception type depends on where the data is corrupt.
            return _reject_image(connection, _CANNOT_UNDERSTAND, "the data set cannot be read")
        try:
            if image:
                self._worklist.add_image(connection.transfer, image)
        except (DiskFullError, QueueFullError) as error:
            return _reject_image(connection, _OUT_OF_RESOURCES, str(error))
        except OSError as error:
            if is_disk_full(error):
                return _reject_image(connection, _OUT_OF_RESOURCES, str(DiskFullError()))
            comment = f"emtn cannot store it: {error.strerror}"
            return _reject_image(connection, _PROCESSING_FAILURE, comment)
        return _SUCCESS

    def _handle_acse_message(self, event: Any) -> None:
        """Record a release before it is acknowledged, so that it survives a crash."""
        if isinstance(event.primitive, A_RELEASE):
            self._worklist.end_transfer(self._connections[event.assoc].transfer, released=True)

    def _handle_disconnection(self, event: Event) -> None:
        self._worklist.end_transfer(self._connections[event.assoc].transfer, released=False)


def _is_unsupported(syntax: str) -> bool:
    file = DicomFile(Path(), Dataset(), syntax, 0, None, (0, 0, 0))
    return bool(get_unsupported_syntax_name(file))


def _read_image(event: Event) -> ReceivedImage | None:
    """Return None for an object made by emtn, which a forwarding PACS sends back."""
    header = _read_header(event)
    if is_made_by_emtn(header):
        return None
    if not any(keyword in header for keyword in ("SOPClassUID", "StudyInstanceUID")):
        raise ValueError("the data set has neither SOPClassUID nor StudyInstanceUID")
    return ReceivedImage.from_header(header, event.encoded_dataset())


def _read_header(event: Any) -> Dataset:
    """Parse only the start of the data set. The rest is parsed in the worker process."""
    syntax, stream = uid.UID(event.context.transfer_syntax), event.request.DataSet
    stream.seek(0)
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
        stream = BytesIO(decompressor.decompress(stream.getvalue(), _MAX_HEADER_BYTES))
    return read_dataset(
        stream,
        is_implicit_VR=syntax == uid.ImplicitVRLittleEndian,
        is_little_endian=syntax != uid.ExplicitVRBigEndian,
        stop_when=lambda tag, *_: tag > _LAST_REQUIRED_TAG,
    )


def _record_rejection(connection: _Connection, cause: str) -> None:
    if not connection.transfer.has_rejected_image:
        logger.warning("Rejected an image: %s", cause)
    connection.transfer.has_rejected_image = True


def _reject_image(connection: _Connection, status: int, comment: str) -> Dataset:
    _record_rejection(connection, comment)
    response = Dataset()
    response.Status, response.ErrorComment = status, comment[:_MAX_COMMENT_LENGTH]
    return response
