import pytest

from emtn.server.errors import remove_cli_advice


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("The spacing is unknown; --spacing supplies it.", "The spacing is unknown."),
        ("There are no lobes. --lobes supplies them.", "There are no lobes."),
        ("it has several scans; name one, or use `emtn batch`", "it has several scans"),
        ("A is 1.5 mm; B is not; set --series 2. C is.", "A is 1.5 mm; B is not. C is."),
        ("a--b.dcm is damaged; send it again", "a--b.dcm is damaged; send it again"),
    ],
)
def test_remove_cli_advice(message, expected):
    assert remove_cli_advice(message) == expected
