"""The classes of `paddle.vision.models.resnet`, from which projects derive networks of their own.

Subclasses replace members and call `_make_layer`, so the names, and the order in which parameters are made,
are Paddle's.
"""

from collections.abc import Callable
from typing import Any, ClassVar

from oarlock import nn
from oarlock.graph.program import Variable

Norm = Callable[[int], nn.Layer]
# By depth: the number of blocks in each of the four stages.
_STAGES = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


class _Block(nn.Layer):
    """Convolutions `conv1`, `conv2` and so on, each with its norm, beside a shortcut."""

    # How many times `planes` channels it yields.
    expansion: ClassVar[int]

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        downsample: nn.Layer | None = None,
        groups: int = 1,
        base_width: int = 64,
        dilation: int = 1,
        norm_layer: Norm | None = None,
    ) -> None:
        super().__init__()
        spatial = {"kernel_size": 3, "stride": stride, "padding": dilation, "dilation": dilation}
        convolutions = self._convolutions(planes, planes * base_width // 64 * groups, groups, spatial)
        for number, (channels, options) in enumerate(convolutions, 1):
            self.add_sublayer(f"conv{number}", nn.Conv2D(inplanes, channels, bias_attr=False, **options))
            self.add_sublayer(f"bn{number}", (norm_layer or nn.BatchNorm2D)(channels))
            inplanes = channels
        self._depth = len(convolutions)
        self.relu, self.downsample, self.stride = nn.ReLU(), downsample, stride

    def _convolutions(self, planes: int, width: int, groups: int, spatial: dict[str, int]) -> list[Any]:
        """The output channels and the options of each. `spatial` are those of the one that has the stride."""
        raise NotImplementedError

    def forward(self, x: Variable) -> Any:
        y = x
        for number in range(1, self._depth + 1):
            y = getattr(self, f"conv{number}")(self.relu(y) if number > 1 else y)
            y = getattr(self, f"bn{number}")(y)
        return self.relu(y + (x if self.downsample is None else self.downsample(x)))


class BasicBlock(_Block):
    expansion = 1

    def _convolutions(self, planes: int, width: int, groups: int, spatial: dict[str, int]) -> list[Any]:
        return [(planes, spatial), (planes, {"kernel_size": 3, "padding": 1})]


class BottleneckBlock(_Block):
    expansion = 4

    def _convolutions(self, planes: int, width: int, groups: int, spatial: dict[str, int]) -> list[Any]:
        pointwise = {"kernel_size": 1}
        return [
            (width, pointwise),
            (width, {**spatial, "groups": groups}),
            (planes * self.expansion, pointwise),
        ]


class ResNet(nn.Layer):
    def __init__(
        self,
        block: type[_Block],
        depth: int = 50,
        width: int = 64,
        num_classes: int = 1000,
        with_pool: bool = True,
        groups: int = 1,
    ) -> None:
        super().__init__()
        if depth not in _STAGES:
            raise ValueError(f"depth must be one of {list(_STAGES)}, but it is {depth!r}")
        self.groups, self.base_width, self.num_classes, self.with_pool = groups, width, num_classes, with_pool
        self.inplanes = 64
        self.conv1, self.bn1 = nn.Conv2D(3, 64, 7, stride=2, padding=3, bias_attr=False), nn.BatchNorm2D(64)
        self.relu, self.maxpool = nn.ReLU(), nn.MaxPool2D(3, stride=2, padding=1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            self._make_layer(block, 64 << stage, count, 2 if stage else 1)
            for stage, count in enumerate(_STAGES[depth])
        )
        if with_pool:
            self.avgpool = nn.AdaptiveAvgPool2D(1)
        if num_classes > 0:
            self.fc = nn.Linear(self.inplanes, num_classes)

    def _make_layer(self, block: type[_Block], planes: int, blocks: int, stride: int = 1) -> nn.Sequential:
        """A stage that reads `inplanes` channels. It leaves there the number that it yields."""
        stage, channels = nn.Sequential(), planes * block.expansion
        for step in (stride, *[1] * (blocks - 1)):
            shortcut = None
            if (step, self.inplanes) != (1, channels):
                projection = nn.Conv2D(self.inplanes, channels, 1, step, bias_attr=False)
                shortcut = nn.Sequential(projection, nn.BatchNorm2D(channels))
            stage.append(block(self.inplanes, planes, step, shortcut, self.groups, self.base_width))
            self.inplanes = channels
        return stage

    def forward(self, x: Variable) -> Any:
        y = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        y = self.layer4(self.layer3(self.layer2(self.layer1(y))))
        y = self.avgpool(y) if self.with_pool else y
        return self.fc(y.flatten(1)) if self.num_classes > 0 else y
