"""The built-in demo: printed glyphs as the source, shaky pen outlines of other glyphs as the target."""

import functools
import shutil
import unicodedata
from pathlib import Path

import filelock
import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont

from cdfsl_jax import files

_SIZE = 48
_FONTS = (
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono", "DejaVuSansMono-Bold"),
    *("DejaVuSerif", "DejaVuSerif-Bold", "DejaVuSerif-Italic", "STIXGeneral", "STIXGeneralBol"),
)
# The glyphs of each split, and how many images of each.
_SPLITS = {
    "source": ("ABCDEFGHJKLMNPQRSTUVWXYZabdefhkmnrt2347?", 80),
    "unlabelled": ("БДЖИЛЦЧШЭЮЯђљњΓΔΘΞΠΣΦΨΩ£¥§¶", 80),
    "val": ("ζηθκςχ$#59", 40),
    "test": ("αβγδελμξπστφψω&@%ßgy", 40),
}


def folder() -> Path:
    """The demo's `source`, `unlabelled`, `val` and `test` folders, drawn on first use."""
    root = files.cache_dir("demo-1")
    root.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(root.with_suffix(".lock")):
        if not root.exists():
            scratch = root.with_suffix(".partial")
            shutil.rmtree(scratch, ignore_errors=True)
            _draw_all(scratch)
            scratch.rename(root)
    return root


def _draw_all(root: Path) -> None:
    rng = np.random.default_rng(0)
    for split, (glyphs, count) in _SPLITS.items():
        style = _printed if split == "source" else _sketched
        for glyph in glyphs:
            class_folder = root / split / unicodedata.name(glyph).lower().replace(" ", "-")
            class_folder.mkdir(parents=True)
            for number in range(count):
                style(_shape(glyph, rng), rng).save(class_folder / f"{number:02}.png", compress_level=1)


@functools.cache
def _font(name: str, size: int) -> ImageFont.FreeTypeFont:
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf"), size)


def _shape(glyph: str, rng: np.random.Generator) -> Image.Image:
    """The glyph as a mask, in a random font, size, place and tilt."""
    font = _font(str(rng.choice(_FONTS)), int(rng.integers(28, 40)))
    left, top, right, bottom = font.getbbox(glyph)
    x, y = (_SIZE - np.array([left + right, top + bottom])) / 2 + rng.uniform(-4, 4, 2)
    mask = Image.new("L", (_SIZE, _SIZE))
    ImageDraw.Draw(mask).text((x, y), glyph, 255, font)
    return mask.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)


def _printed(shape: Image.Image, rng: np.random.Generator) -> Image.Image:
    return _paint(shape, ink=rng.uniform(0, 110, 3), paper=rng.uniform(140, 255, 3), grain=4, rng=rng)


def _sketched(shape: Image.Image, rng: np.random.Generator) -> Image.Image:
    corners = np.array([0, 0, 0, 1, 1, 1, 1, 0]) * _SIZE + rng.uniform(-4, 4, 8)
    shape = shape.transform(shape.size, Image.Transform.QUAD, tuple(corners), Image.Resampling.BILINEAR)
    outline = ImageChops.subtract(shape.filter(ImageFilter.MaxFilter(3)), shape.filter(ImageFilter.MinFilter(3)))
    ImageDraw.Draw(outline).line(rng.uniform(0, _SIZE, 4).tolist(), 140)
    paper = np.array([235, 225, 200]) * rng.uniform(0.8, 1.05)
    return _paint(outline, ink=np.array([50, 50, 90]) * rng.uniform(0.3, 1.6), paper=paper, grain=12, rng=rng)


def _paint(
    mask: Image.Image, ink: np.ndarray, paper: np.ndarray, grain: float, rng: np.random.Generator
) -> Image.Image:
    cover = np.asarray(mask)[..., None] / 255
    pixels = cover * ink + (1 - cover) * paper + rng.normal(0, grain, cover.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
