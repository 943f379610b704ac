"""Decoding of text in each DICOM character set."""

import pytest
from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from emtn.io.dicom.tags import get_decoded_text, get_raw_value

CHINESE, KOREAN = "张^小东".encode("gb2312"), "홍^길동".encode("euc_kr")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("character_set", "value", "expected"),
    [
        (b"", "Müller^Jörg".encode(), "Müller^Jörg"),
        (b"", "Müller^Jörg".encode("latin-1"), "Müller^Jörg"),
        (b"ISO_IR 100", "Müller".encode("latin-1"), "Müller"),
        (b"ISO_IR 203", "Œuvre^Žan".encode("iso8859_15"), "Œuvre^Žan"),
        (b"\\ISO 2022 IR 203", b"\x1b-b" + "Œuvre".encode("iso8859_15"), "Œuvre"),
        (b"GB18030", "王^小東".encode("gb18030"), "王^小東"),
        (
            b"\\ISO 2022 IR 58",
            b"Zhang=\x1b$)A" + CHINESE.replace(b"^", b"^\x1b$)A"),
            "Zhang=张^小东",
        ),
        (b"ISO 2022 IR 58", b"\x1b$)A" + CHINESE, "张^小东"),
        (b"\\ISO 2022 IR 149", b"Hong=\x1b$)C" + KOREAN, "Hong=홍^길동"),
        (b"ISO 2022 IR 149", b"\x1b$)C" + KOREAN, "홍^길동"),
        (b"\\ISO 2022 IR 149", KOREAN, "홍^길동"),
        (b"\\ISO 2022 IR 87", "Yamada=山田^太郎".encode("iso2022_jp"), "Yamada=山田^太郎"),
        (b"ISO 2022 IR 13\\ISO 2022 IR 87", b"\xd4\xcf=\x1b$B;3ED\x1b(J^", "ﾔﾏ=山田^"),
        (b"ISO_IR 192", b"A\xff\x1b", "A\ufffd"),
    ],
)
def test_name_is_decoded_and_keeps_its_bytes(character_set, value, expected):
    elements = [
        RawDataElement(Tag(keyword), vr, len(content), content, 0, False, True)
        for keyword, vr, content in (
            ("SpecificCharacterSet", "CS", character_set),
            ("PatientName", "PN", value),
        )
    ]
    header = Dataset({element.tag: element for element in elements})
    assert get_decoded_text(header, "PatientName") == expected
    assert get_raw_value(header, "PatientName") == value
