"""Weights from elsewhere, against the PyTorch code that they were made for."""

import os
import pickle

import jax
import numpy as np
import pytest
from PIL import Image

import cdfsl_jax
from cdfsl_jax import UserError
from cdfsl_jax.models import stylizers
from cdfsl_jax.pretrained import adain_files, torch_file
from tests import support

pytestmark = pytest.mark.xdist_group("torch")


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def picture():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8)).resize((300, 300))


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50.a1_in1k"])
def test_timm_resnets(torch, picture, name):
    timm = pytest.importorskip("timm")
    model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    picture = picture.resize((235, 235))
    pixels = torch.tensor(np.array(picture.crop((5, 5, 229, 229))) / 255, dtype=torch.float32)
    normalised = (pixels - torch.tensor(model.pretrained_cfg["mean"])) / torch.tensor(model.pretrained_cfg["std"])
    expected = model(normalised.permute(2, 0, 1)[None]).detach()
    np.testing.assert_allclose(cdfsl_jax.embed(f"timm/{name}", picture), expected, atol=1e-3)


def test_dinov2(torch, picture):
    transformers, name = pytest.importorskip("transformers"), "facebook/dinov2-small"
    inputs = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")(picture, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name)(**inputs).pooler_output.detach()
    np.testing.assert_allclose(cdfsl_jax.embed(name, picture), expected, atol=1e-3)


@pytest.mark.parametrize("config", ["best", "contrastive"])
def test_a_pretrained_encoder_adapts_without_a_source(trained, data, tmp_path, config):
    overrides = support.tiny(
        config, data, **{"data.source": "", "model.pretrained": trained.workdir, "model.backbone": "resnet12"}
    )
    adapted = cdfsl_jax.train(f"{config}:folders,small", overrides, tmp_path)
    after, before = support.weights(adapted.workdir), support.weights(trained.workdir)
    kernel, statistic = "encoder/params/block1/conv1/kernel", "encoder/batch_stats/block1/bn1/mean"
    assert 0 < np.abs(after[kernel] - before[kernel]).max() < 1e-3
    np.testing.assert_array_equal(after[statistic], before[statistic])


def test_an_unsupported_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UserError, match="not one of the supported models"):
        cdfsl_jax.load(tmp_path)


@pytest.fixture(scope="module")
def adain(torch, tmp_path_factory):
    """Random networks of the published layout, saved in PyTorch's old and new containers."""
    nn, folder = torch.nn, tmp_path_factory.mktemp("adain")
    torch.manual_seed(0)

    def chain(width, plan, between):
        for item in plan:
            yield from [between] if item == "-" else [nn.ReflectionPad2d(1), nn.Conv2d(width, item, 3), nn.ReLU()]
            width = width if item == "-" else item

    pool, double = nn.MaxPool2d(2, ceil_mode=True), nn.Upsample(scale_factor=2)
    vgg = nn.Sequential(
        nn.Conv2d(3, 3, 1), *chain(3, [64, 64, "-", 128, 128, "-", 256, 256, 256, 256, "-", 512, 512], pool)
    )
    decoder = nn.Sequential(*chain(512, [256, "-", 256, 256, 256, 128, "-", 128, 64, "-", 64, 3], double))[:-1]
    for layer in (*vgg, *decoder):
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    decoder[-1].weight.data *= 0.05  # so that few outputs are clipped
    decoder[-1].bias.data.fill_(0.5)
    torch.save(vgg.state_dict(), folder / "vgg.pth", _use_new_zipfile_serialization=False)
    torch.save(decoder.state_dict(), folder / "decoder.pth")
    return vgg[:31], decoder, str(folder / "vgg.pth"), str(folder / "decoder.pth")


def test_the_vgg_stylizer_equals_pytorchs(torch, adain):
    vgg, decoder, *paths = adain
    content, style = np.random.default_rng(0).random((2, 2, 20, 20, 3), np.float32)
    with torch.no_grad():
        c, s = (vgg(torch.tensor(images).permute(0, 3, 1, 2)) for images in (content, style))
        (c_var, c_mean), (s_var, s_mean) = (torch.var_mean(x, (2, 3), keepdim=True) for x in (c, s))
        mixed = 0.7 * ((c - c_mean) * ((s_var + 1e-5) / (c_var + 1e-5)).sqrt() + s_mean) + 0.3 * c
        expected = torch.nn.functional.interpolate(decoder(mixed), 20, mode="bilinear", antialias=True).clip(0, 1)

    @jax.jit
    def stylize(ours, theirs):
        return stylizers.stylize(
            lambda x: stylizers.encode_vgg(ours, x), lambda x: stylizers.decode_vgg(theirs, x), content, style, 0.7
        )

    assert expected.std() > 0.05
    np.testing.assert_allclose(stylize(*adain_files.load(*paths)), expected.permute(0, 2, 3, 1), atol=2e-3)


def test_a_run_with_the_vgg_files_trains_no_decoder_and_says_so(adain, data, tmp_path):
    overrides = support.tiny("stylize", data, budget=0.2, **{"stylizer.vgg": adain[2], "stylizer.decoder": adain[3]})
    run = cdfsl_jax.train("stylize:folders,small", overrides, tmp_path)
    assert run.results["stylizer"] == "pretrained VGG"
    assert '"decoder"' not in (tmp_path / "metrics.jsonl").read_text()
    with pytest.raises(UserError, match=r"not laid out like vgg_normalised\.pth"):
        adain_files.load(adain[3], adain[2])


def test_a_pickle_that_names_code_is_refused_unrun(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "file.pth").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(UserError, match=r"refers to \w+\.mkdir"):
        torch_file.load(str(tmp_path / "file.pth"))
    assert not (tmp_path / "ran").exists()
