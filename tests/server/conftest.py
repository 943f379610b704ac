import pytest
from builders import write_volume
from server.harness import IDLE_TIMEOUT_SECONDS, Pacs, Server

from emtn.phantom import generate_chest_phantom


@pytest.fixture(scope="session")
def small_chest():
    return generate_chest_phantom(size=128, slice_count=16)[0]


@pytest.fixture(scope="session")
def clear_chest():
    return generate_chest_phantom(size=128, slice_count=16, with_lesions=False)[0]


@pytest.fixture(scope="session")
def nifti_bytes(small_chest, tmp_path_factory):
    return write_volume(small_chest, tmp_path_factory.mktemp("volume") / "a.nii.gz").read_bytes()


@pytest.fixture(scope="session")
def pacs():
    with Pacs() as instance:
        yield instance


@pytest.fixture(scope="session")
def server(pacs, tmp_path_factory):
    options = ("--dicom-port", 0, "--send-to", pacs.address, "--quiet-time", IDLE_TIMEOUT_SECONDS)
    limits = ("--allow", "SCANNER@127.0.0.1", "--max-upload", 12)
    with Server(tmp_path_factory.mktemp("server"), *options, *limits) as instance:
        yield instance
    # No test may cause an identifier, the token or a traceback to be printed.
    output = (instance.log + instance.banner).lower()
    assert not [word for word in ("secret", instance.token, "traceback") if word in output], output
    assert instance.process.returncode == 0
