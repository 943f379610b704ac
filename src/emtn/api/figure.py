"""The image that `Analysis.plot` returns."""

from base64 import b64encode
from dataclasses import dataclass
from pathlib import Path

from emtn.api.arguments import PathLike, validate_path
from emtn.core.errors import InputError
from emtn.core.files import write_bytes


@dataclass(frozen=True, repr=False)
class Figure:
    """A PNG image that a notebook displays. `png` is the content of its file."""

    png: bytes

    def save(self, path: PathLike) -> Path:
        """Write the image to `path`, replacing any file there, and return the path.

        Raises:
            InputError: If `path` does not end in .png.
        """
        path = validate_path(path, "path")
        if path.suffix.lower() != ".png":
            raise InputError(f"path must end in .png, not {path.name!r}")
        write_bytes(path, self.png)
        return path

    def to_html(self) -> str:
        """Return an `<img>` element that embeds the image."""
        source = f"data:image/png;base64,{b64encode(self.png).decode()}"
        return f'<img src="{source}" alt="CT slice with its masks" style="max-width:100%">'

    def _repr_png_(self) -> bytes:
        return self.png

    def __repr__(self) -> str:
        return "<emtn figure: display it in a notebook, or call .save('figure.png')>"
