"""Photos as people save them."""

import io

import pytest
from PIL import Image

from apollia_core.prompting import pixels


def saved(image, kind, **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "seen"),
    [
        ("RGB", (200, 0, 0), "WEBP", (200, 0, 0)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("L", 100, "JPEG", (100, 100, 100)),
        ("I;16", 100 * 257, "PNG", (100, 100, 100)),
        ("1", 1, "PNG", (255, 255, 255)),
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("RGBA", (0, 0, 0, 0), "GIF", (255, 255, 255)),
        ("LA", (0, 128), "PNG", (127, 127, 127)),
    ],
)
def test_each_kind_has_the_colour_that_a_person_sees(mode, colour, kind, seen):
    decoded = pixels.decode(saved(Image.new(mode, (8, 4), colour), kind))
    assert (decoded.width, decoded.height, len(decoded.rgb)) == (8, 4, 96)
    assert list(decoded.rgb[:3]) == pytest.approx(seen, abs=4)


def test_a_photo_is_turned_upright():
    image, exif = Image.new("RGB", (32, 16), "white"), Image.Exif()
    image.paste("black", (0, 0, 16, 16))
    exif[0x0112] = 6  # The left side is the top.
    decoded = pixels.decode(saved(image, "JPEG", exif=exif))
    assert (decoded.width, decoded.height, decoded.rgb[0] < 9, decoded.rgb[-1] > 246) == (16, 32, True, True)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP"])
def test_a_file_that_was_cut_is_refused(kind):
    data = saved(Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 50), kind)
    for size in (12, len(data) // 2):
        with pytest.raises(ValueError, match="damaged"):
            pixels.decode(data[:size])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 14_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(ValueError, match="80,000,000 pixels"):
        pixels.decode(saved(Image.new("1", (side, side)), "PNG")[:200])
