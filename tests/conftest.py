import gc
import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import inference_cache
import pytest
from builders import SHARED_DATA, write_series
from stores import FORMAT_VERSIONS, extract_stores

import emtn
from emtn.core.allocator import configure_allocator
from emtn.phantom import generate_chest_phantom

pytest_plugins = ["browser_fixtures", "scheduling"]

inference_cache.install_import_hook()  # before another conftest.py imports onnxruntime

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
)


def pytest_configure(config):
    """Set the environment, which pytest-xdist's workers and all subprocesses inherit."""
    gc.set_threshold(100_000)  # as in the command line; imports allocate many objects
    configure_allocator()
    if hasattr(config, "workerinput"):
        return
    for name in THREAD_VARIABLES:  # test files already run in parallel processes
        os.environ.setdefault(name, "1")
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")  # fewer page faults
    paths = str(Path(inference_cache.__file__).parent), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if inference_cache.DIRECTORY_VARIABLE not in os.environ:
        directory = TemporaryDirectory(prefix="emtn-inference-", ignore_cleanup_errors=True)
        os.environ[inference_cache.DIRECTORY_VARIABLE] = directory.name
        config.add_cleanup(directory.cleanup)


@pytest.fixture(scope="session")
def chest_and_truth():
    return generate_chest_phantom(size=192, slice_count=24)


@pytest.fixture(scope="session")
def chest(chest_and_truth):
    return chest_and_truth[0]


@pytest.fixture(scope="session")
def voxel_ml(chest):
    return chest.grid.voxel_ml[0]


@pytest.fixture(scope="session")
def truth(chest_and_truth):
    return chest_and_truth[1]


@pytest.fixture(scope="session")
def analysis(chest):
    return emtn.analyze(chest)


@pytest.fixture(scope="session")
def series(chest, tmp_path_factory):
    directory = tmp_path_factory.mktemp("series")
    write_series(chest, directory)
    return directory


@pytest.fixture(scope="session")
def shared_scans():
    if not (SHARED_DATA / "scans").is_dir():
        pytest.skip("needs the real CT data in ../shared/data")
    return SHARED_DATA / "scans"


@pytest.fixture
def in_process(monkeypatch):
    """Run batch jobs in the test process, which has already loaded the model."""
    from emtn.pipeline.worker_pool import WorkerPool

    monkeypatch.setattr(WorkerPool, "run", lambda self, function, *given, cores: function(*given))


@pytest.fixture
def uncached_inference(monkeypatch):
    """Run the network on every call, in this process and in new ones."""
    monkeypatch.setenv(inference_cache.DIRECTORY_VARIABLE, "")


@pytest.fixture(scope="module")
def small_calibration_sample():
    """Make training runs store 8 slices for the quantization of their export."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("emtn.training.trainer._SAMPLE_SIZE", 8)
        yield


@pytest.fixture
def cheap_training(small_calibration_sample, monkeypatch):
    """For tests of a run's mechanics: narrow the `compact` network, and plot no curves."""
    from emtn.networks.architecture import PRESETS

    widths = {
        "encoder_widths": ((16,), (16,), (32,), (64,)),
        "decoder_widths": ((32,), (16,), (16, 16)),
    }
    monkeypatch.setitem(PRESETS, "compact", replace(PRESETS["compact"], **widths))
    monkeypatch.setattr("emtn.training.metrics_log._plot_curves", lambda *_: b"curves")


@pytest.fixture(scope="session")
def stores_by_format(tmp_path_factory):
    """The extracted stores of each earlier format. Tests copy what they modify."""
    return {
        version: extract_stores(version, tmp_path_factory.mktemp(f"format-{version}"))
        for version in FORMAT_VERSIONS
    }


@pytest.fixture(params=FORMAT_VERSIONS, ids="format-{}".format)
def stores(request, stores_by_format, tmp_path, monkeypatch):
    """The directory of one earlier format's stores. The working directory is empty."""
    monkeypatch.chdir(tmp_path)
    return stores_by_format[request.param]
