"""Mistakes are refused with their cause, before anything is trained or written."""

import shutil

import pytest

from tests import support


@pytest.fixture
def refused(command, data, tmp_path):
    def check(changes, *words):
        command(*support.train_arguments("ssl", support.tiny("ssl", data) | changes, tmp_path / "run")).refused(*words)
        assert not (tmp_path / "run").exists()

    return check


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"data.sorce": "x"}, "Did you mean 'data.source'"),
        ({"backbone": "conv4"}, "Did you mean 'model.backbone'"),
        ({"model.backbone": "resnet21"}, "Did you mean 'resnet1"),
        ({"eval.classifiers": "cosin"}, "Did you mean 'cosine'"),
        ({"budget": "lots"}, "budget must be a number"),
        ({"budget": -1}, "0 or more"),
        ({"seed": 1.5}, "whole number"),
        ({"seed": 2**40}, "seed must be"),
        ({"model.image_size": 8}, "image_size must be 16"),
        ({"augment.weak.flip": 2}, "In augment.weak: flip must be between"),
        ({"stages.pretrain.objectives.rotation.batch": 0}, "batch must be above 0"),
        ({"stages.pretrain.optimizer.name": "sdg"}, "Did you mean 'sgd'"),
        ({"data.source": ""}, "--config.data.source=DIR"),
        ({"data.unlabelled": ""}, "--config.data.unlabelled=DIR"),
        ({"data.test": "/no/such/folder"}, "/no/such/folder does not exist"),
        ({"eval.way": 6}, "has 5 classes, fewer than the 6 ways"),
        ({"eval.query": 15}, "--config.eval.query=8 would fit"),
        ({"stages.episodic.objectives.protonet.query": 15}, "objectives.protonet.query=5 would fit"),
        ({"eval.classifiers": "attention"}, "needs the attention objective"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_bad_settings(refused, changes, words):
    refused(changes, words)


def test_empty_and_misshapen_folders(refused, data, tmp_path):
    (tmp_path / "empty").mkdir()
    refused({"data.unlabelled": tmp_path / "empty"}, tmp_path / "empty", "no images")
    refused({"data.source": data / "source/a"}, "10 images outside any class folder")
    source = shutil.copytree(data / "source", tmp_path / "source")
    (source / "nothing").mkdir()
    refused({"data.source": source}, "'nothing' has 0 images")


def test_a_class_made_short_by_broken_files(refused, data, tmp_path):
    test = shutil.copytree(data / "test", tmp_path / "test")
    for path in sorted((test / "k").iterdir())[:7]:
        path.write_text("")
    refused({"data.test": test}, test, "class 'k' has 3", "query=1 would fit")


@pytest.mark.parametrize("split", ["source", "unlabelled"])
def test_test_images_in_the_training_data(refused, data, split):
    refused({f"data.{split}": data / "test"}, "50 of the 50 test images", split)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train"], "Name one config"),
        (["train", "slls"], "Did you mean 'ssl'"),
        (["train", "--config=configs/sssl.py"], "Did you mean 'configs/ssl.py'"),
        (["train", "ssl:folder"], "Did you mean 'folders'"),
        (["train", "ssl", "--config.data.source=x"], "add :folders"),
        (["train", "ssl", "--data.source=x"], "start with --config."),
        (["train", "ssl", "--config.seed"], "needs a value"),
        (["train", "ssl:miniimagenet"], "--config.data.root=DIR"),
        (["train", "ssl:domainnet", "--config.data.target=scetch"], "Did you mean 'sketch'"),
        (["train", "ssl", "--config.seed=1", "--config.seed=2"], "--config.seed is given twice"),
        (["predict", "runs/a", "--support=a", "--support=b", "c"], "--support is given twice"),
        (["eval", "runs/a", "--test="], "--test is empty"),
        (["eval"], "Give either RUN or --features"),
        (["eval", "runs/missing"], "no run at runs/missing"),
        (["eval", "tests"], "not a work directory"),
        (["eval", "LICENSE"], "not an encoder file"),
        (["eval", "--features", "LICENSE"], "not an .npz"),
        (["embed", "runs/a", "tests", "--out", "tests"], "is a folder"),
    ],
    ids=str,
)
def test_bad_commands(command, arguments, words):
    command(*arguments).refused(words)
