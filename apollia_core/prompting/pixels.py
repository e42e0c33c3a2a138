"""An image file as the pixels that a person sees in it. Pillow does the decoding."""

from __future__ import annotations

import io

from apollia_core.errors import BackendNotConfigured
from apollia_core.libllama.projector import Pixels

MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")


def decode(data: bytes) -> Pixels:
    """Upright, and on white where it is transparent. Of an animation, the first frame."""
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError:
        raise BackendNotConfigured("images need an extra: pip install 'apollia_core[images]'") from None

    too_large = ValueError(f"the image has more than {MAX_PIXELS:,} pixels: scale it down")
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if is_small := image.width * image.height <= MAX_PIXELS:
            image = ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise ValueError("the image is damaged, or is not a PNG, JPEG, GIF or WebP file") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise ValueError(f"the image is damaged: {error}") from None
    if not is_small:
        raise too_large
    if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey, and not scale them.
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return Pixels(image.width, image.height, image.convert("RGB").tobytes())
