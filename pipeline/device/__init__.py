"""The stages that use a device. Their declarations, in `options` and `stages`, load without JAX."""

from typing import TYPE_CHECKING

from pipeline.registry import provide

if TYPE_CHECKING:
    from pipeline.device.stages import Predict as predict
    from pipeline.device.stages import ToDevice as to_device
    from pipeline.device.stages import Train as train

__all__ = ["predict", "to_device", "train"]

provide(
    "stage", __name__, {"predict": "stages:Predict", "to_device": "stages:ToDevice", "train": "stages:Train"}
)
