"""Screenshots: PNG bytes wherever they travel. Pillow is imported on first use, since a text guide runs without it."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

from mempi.errors import MempiError, first_line, require

if TYPE_CHECKING:
    from PIL import Image

MAX_BYTES = 32 * 2**20
MAX_PIXELS = 50_000_000
FORMATS = ("PNG", "JPEG", "WEBP")

Screenshot = Union[bytes, str, Path, "Image.Image"]


def image_bytes(screenshot: Screenshot) -> bytes:
    """A screenshot as an image file's bytes: a path is read, and a PIL image is encoded as PNG."""
    from PIL import Image

    if isinstance(screenshot, bytes):
        return screenshot
    if isinstance(screenshot, Image.Image):
        file = io.BytesIO()
        screenshot.convert("RGB").save(file, "PNG")
        return file.getvalue()
    path = Path(screenshot)
    require(path.is_file(), f"there is no screenshot {path}")
    require(path.stat().st_size <= MAX_BYTES, f"{path} is over the limit of {MAX_BYTES // 2**20} MiB")
    return path.read_bytes()


def open_image(data: bytes, longest_side: int) -> Any:
    """Decodes an image file's bytes to an RGB PIL image, shrunk to at most `longest_side` pixels."""
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        require(image.width * image.height <= MAX_PIXELS, f"a screenshot may have at most {MAX_PIXELS:,} pixels")
        shown = image.convert("RGB")
    except (Image.DecompressionBombError, OSError, SyntaxError, ValueError) as error:
        raise MempiError(f"a screenshot must be a whole PNG, JPEG or WebP file ({first_line(error)})") from error
    shown.thumbnail((longest_side, longest_side))
    return shown
