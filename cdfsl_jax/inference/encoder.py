"""A trained encoder with all that it needs away from its training data, and its file."""

import dataclasses
from typing import Any

from cdfsl_jax import files, tensor_file
from cdfsl_jax.data.images import Framing
from cdfsl_jax.errors import build, require
from cdfsl_jax.evaluation import classifiers, embedding
from cdfsl_jax.evaluation.protocol import Protocol
from cdfsl_jax.evaluation.whitening import Whitening
from cdfsl_jax.models import attention
from cdfsl_jax.models.backbones import ModelSpec, Variables


def framing(model: ModelSpec) -> Framing:
    return Framing(model.stored_size, round(model.stored_size * model.zoom))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Encoder:
    model: ModelSpec
    variables: Variables
    protocol: Protocol
    attention_layers: dict[str, attention.Layer] = dataclasses.field(default_factory=dict)
    whitening: Whitening | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # the config that trained it

    def __repr__(self) -> str:
        return f"Encoder({self.model.backbone}, {self.model.image_size} px, {self.own_classifier})"

    @property
    def own_classifier(self) -> str:
        return self.protocol.classifiers[0]

    @property
    def framing(self) -> Framing:
        return framing(self.model)

    def readout(self, classifier: str) -> embedding.Pooled:
        """What the named classifier reads from each image."""
        classifiers.require_name(classifier)
        if classifier.startswith(classifiers.ADAPTED):
            require(self.whitening, f"{classifier} needs a trained run. Adapt this model to unlabelled images first.")
            return embedding.Adapted(self.model, self.variables, self.whitening)
        if isinstance(on_maps := self.classifier(classifier, shot=1), classifiers.OnMaps):
            return embedding.AfterBlock(self.model, self.variables, on_maps.block)
        return embedding.Pooled(self.model, self.variables)

    def feature_readout(self, classifier: str) -> embedding.Pooled:
        """The same, but one vector an image even where the classifier reads whole maps."""
        readout = self.readout(classifier)
        return embedding.Pooled(self.model, self.variables) if isinstance(readout, embedding.AfterBlock) else readout

    def classifier(self, name: str, shot: int) -> classifiers.Classifier:
        """`shot` is the size of the largest class in the support."""
        if name == classifiers.ATTENTION:
            require(self.attention_layers, "This encoder was trained without attention layers.")
            block = attention.first_block(self.attention_layers)
            return classifiers.AttentionHead(self.model, self.variables, block, self.attention_layers, shot)
        if name == classifiers.STYLEMIX:
            blocks, alpha, p = self.protocol.mix_blocks, self.protocol.mix_alpha, self.protocol.mix_p
            return classifiers.MixedAtTestTime(self.model, self.variables, min(blocks), blocks, alpha, p)
        return classifiers.on_features(name)

    def as_tree_and_header(self) -> tuple[dict[str, Any], dict[str, Any]]:
        whitening = self.whitening._asdict() if self.whitening else {}
        tree = {"encoder": self.variables, "attention": self.attention_layers, "whitening": whitening}
        return tree, {"model": vars(self.model), "eval": vars(self.protocol), "config": self.settings}

    def save(self, path: files.PathLike) -> None:
        tensor_file.save(path, *self.as_tree_and_header())

    @classmethod
    def load(cls, path: files.PathLike) -> "Encoder":
        tree, header = tensor_file.load(path)
        require("model" in header, f"{path} holds a stage of training, not a finished encoder.")
        model, protocol = build(ModelSpec, header["model"], str(path)), build(Protocol, header["eval"], str(path))
        whitening = Whitening(**tree["whitening"]) if "whitening" in tree else None
        return cls(model, tree["encoder"], protocol, tree.get("attention", {}), whitening, header["config"])
