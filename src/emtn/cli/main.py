"""The `emtn` command."""

import gc
import io
import os
import sys

import click

from emtn.cli import analysis, batch, compare, research, schema, serve
from emtn.cli.terminal import sanitize_text
from emtn.core.allocator import configure_allocator
from emtn.core.errors import EmtnError
from emtn.version import __version__

_GC_ALLOCATION_THRESHOLD = 100_000  # imports allocate many objects, and none is garbage
_SWITCH_INTERVAL_SECONDS = 1e-4  # so that an importing thread does not block computing threads
_PACKAGES_BY_EXTRA = {
    "train": (
        "torch",
        "lightning_fabric",
        "timm",
        "onnx",
        "onnxscript",
        "pydantic",
        "safetensors",
        "tomli_w",
    ),
    "evaluate": ("matplotlib", "SimpleITK"),
    "serve": ("uvicorn", "fastapi", "starlette", "pynetdicom", "python_multipart", "filelock"),
    "cluster": ("dask", "distributed"),
}


@click.group(
    commands=[
        *(analysis.demo, analysis.analyze, batch.batch, compare.compare, serve.serve),
        *(research.cohort, research.train, research.export, research.evaluate, research.study),
        schema.schema,
    ],
    context_settings={"show_default": True, "max_content_width": 100},
)
@click.version_option(__version__, message="emtn %(version)s")
def app() -> None:
    """Diagnosis, lesion masks and severity from a chest CT."""


def main() -> None:
    """Run the command line, and turn expected errors into a one-line message and status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # escape what the console cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    # emtn manages its own threads; idle OpenBLAS threads would busy-wait beside them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if sys.argv[1:2] in (["analyze"], ["compare"], ["demo"]):
        # pydicom and nibabel import these if they are installed, for features that emtn never uses.
        for name in ("requests", "tqdm", "scipy"):
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
        gc.disable()  # these commands are short and create few reference cycles
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    configure_allocator()
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    try:
        app(prog_name="emtn", windows_expand_args=False)
    except EmtnError as error:
        sys.exit(sanitize_text(f"emtn: {error}"))
    except OSError as error:
        sys.exit(sanitize_text(f"emtn: {error.filename or 'error'}: {error.strerror or error}"))
    except MemoryError:
        sys.exit("emtn: there is not enough memory for this input")
    except ModuleNotFoundError as error:
        package = (error.name or "").split(".")[0]
        extra = next(
            (name for name, packages in _PACKAGES_BY_EXTRA.items() if package in packages), None
        )
        if extra is None:
            raise
        if sys.argv[1] in ("train", "export", "study"):
            extra = "train"
        sys.exit(
            f"emtn: this command needs the {extra} extra; in emtn's source directory, run: "
            f"pip install '.[{extra}]'"
        )
    finally:
        if "triton" not in sys.modules:  # it would report frozen objects as leaked
            gc.freeze()  # skip the full collection at exit
