"""`best` suits its views to the pool."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from cdfsl_jax import UserError
from cdfsl_jax.config import loading
from tests import support

OUTLINES = {"drawings": (0.2, 0.25), "photographs": (0, 0)}


def draw(folder, count, ground, ink):
    folder.mkdir(exist_ok=True)
    for number, points in enumerate(np.random.default_rng(0).integers(0, 60, (count, 8))):
        image = Image.new("RGB", (90, 60), ground)
        ImageDraw.Draw(image).line(points.tolist(), ink, 2)
        image.save(folder / f"{number}.jpg")


def built_on_best(folder, change):
    (folder / "mine.py").write_text(
        "from cdfsl_jax.config import loading\n"
        "import runpy\n"
        "def get_config(presets):\n"
        "    config = runpy.run_path(str(loading.shipped()['best']))['get_config'](presets)\n"
        f"    {change}\n"
        "    return config\n"
    )
    return folder / "mine.py"


def augmentations(pool, config="best", **more):
    return loading.load(f"{config}:folders,small", {"data.unlabelled": pool, **more})["augment"]


def outlines(*arguments, **more):
    chosen = augmentations(*arguments, **more)
    return chosen["weak"]["outline"], chosen["strong"]["outline"]


@pytest.mark.parametrize(
    ("count", "ground", "ink", "kind"),
    [
        (20, "white", "black", "drawings"),
        (20, "black", "white", "drawings"),
        (20, "navy", "white", "photographs"),
        (2, "white", "black", "photographs"),
    ],
)
def test_outlines_are_for_a_pool_with_drawings(tmp_path, count, ground, ink, kind):
    support.write_classes(tmp_path, "abcd", 10, seed=0)
    draw(tmp_path / "z", count, ground, ink)
    (tmp_path / "a/broken.png").write_text("not an image")
    assert outlines(tmp_path) == OUTLINES[kind]


def test_photographs_keep_their_colours(data):
    views = augmentations(data / "unlabelled")
    assert {name: view["hue"] for name, view in views.items()} == {"weak": 0, "strong": 0.05}
    for view in views.values():
        assert view["grey"] == view["invert"] == 0


def test_only_photographs_may_be_turned(data, tmp_path):
    def symmetries(pool, **more):
        settings = loading.load("best:folders,small", {"data.unlabelled": pool, **more})
        return settings["stages"]["pretrain"]["objectives"]["simclr"]["symmetries"]

    draw(tmp_path, 20, "white", "black")
    assert symmetries(data / "unlabelled") and not symmetries(tmp_path)
    assert not symmetries(data / "unlabelled", **{"augment.strong.flip": 0})


def test_a_file_may_remove_an_objective_that_has_defaults_for_photographs(data, tmp_path):
    mine = built_on_best(tmp_path, "del config.stages.pretrain.objectives.simclr")
    settings = loading.load(f"{mine}:folders,small", {"data.unlabelled": data / "unlabelled"})
    assert list(settings["stages"]["pretrain"]["objectives"]) == ["supervised"]


def test_a_key_that_was_set_wins(data, tmp_path):
    assert outlines(data / "unlabelled", **{"augment.strong.outline": 0.25}) == (0, 0.25)
    mine = built_on_best(tmp_path, "config.augment.weak.outline = 0.5")
    assert outlines(data / "unlabelled", mine) == (0.5, 0)


def test_a_key_for_photographs_is_refused_among_drawings(data, tmp_path):
    key = {"for_photographs.augment.weak.outline": 0.1}
    assert outlines(data / "unlabelled", **key) == (0.1, 0)
    draw(tmp_path, 20, "white", "black")
    with pytest.raises(UserError, match="no pool of photographs"):
        outlines(tmp_path, **key)
