"""The product's backbones in PyTorch."""

import torchvision
from torch import nn


def _conv_bn(inputs, outputs, size=3):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False), nn.BatchNorm2d(outputs)


class ResNet12Block(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        active = nn.LeakyReLU(0.1, inplace=True)
        self.body = nn.Sequential(
            *_conv_bn(inputs, width), active, *_conv_bn(width, width), active, *_conv_bn(width, width)
        )
        self.shortcut = nn.Sequential(*_conv_bn(inputs, width, 1))
        self.finish = nn.Sequential(nn.MaxPool2d(2), active)

    def forward(self, x):
        return self.finish(self.body(x) + self.shortcut(x))


def encoder(backbone, width):
    """Pools before each activation, as the product does."""
    if backbone == "resnet18":
        network = torchvision.models.resnet18()
        network.fc = nn.Identity()
        return network
    widths = [round(width * base) for base in ((64,) * 4 if backbone == "conv4" else (64, 160, 320, 640))]
    pairs = zip([3, *widths], widths, strict=False)
    if backbone == "conv4":
        return nn.Sequential(
            *(nn.Sequential(*_conv_bn(*pair), nn.MaxPool2d(2), nn.ReLU(True)) for pair in pairs), nn.Flatten()
        )
    return nn.Sequential(*(ResNet12Block(*pair) for pair in pairs), nn.AdaptiveAvgPool2d(1), nn.Flatten())
