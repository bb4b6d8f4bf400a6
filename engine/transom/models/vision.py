"""What a family says of the images that it takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from transom.errors import StartupError
from transom.models.config import Config


@dataclass(frozen=True, kw_only=True)
class ImageMarkers:
    """The text that stands for an image in a prompt."""

    placeholder: str  # what the chat template writes
    before: str
    soft: str  # once for each of the image's rows
    after: str
    with_crops: str = "{image} {crops}"  # where the processor gives crops beside the whole image


@dataclass(frozen=True, kw_only=True)
class Vision:
    """How one checkpoint, under given options, turns an image into tokens."""

    processor: str  # an image processor of transformers' kind, as "module:Class"
    settings: dict[str, Any]  # its arguments
    markers: ImageMarkers
    soft_token_id: int
    most_tokens: int  # in one unbroken run


@dataclass(frozen=True, kw_only=True)
class TowerSizes:
    """Counts of numbers in a tower and its projector, norms and biases aside."""

    layer_parameters: int  # which stay as narrow as they were saved
    other_parameters: int
    largest_tensor: int
    activations: int  # a bound on how many are alive at once


@dataclass(frozen=True, kw_only=True)
class VisionTower:
    """One architecture of image encoder."""

    # From the whole config, the processor's saved settings, and --mm-processor-kwargs.
    describe: Callable[[Mapping[str, Any], dict[str, Any], Mapping[str, Any]], Vision]
    # From the `vision_config`, the text model's hidden size, and the most tokens in an image.
    sizes: Callable[[Config, int, int], TowerSizes]
    encoder: str  # an `Encoder`, as "module:Class"


def processor_settings(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`defaults`, changed by --mm-processor-kwargs. Each value must be of its default's type."""
    flags = Config(given, subject="--mm-processor-kwargs")
    settings = dict(defaults)
    for key in given:
        match defaults.get(key):
            case None:
                raise StartupError(f"--mm-processor-kwargs: this model takes {', '.join(defaults)}, but not {key}.")
            case bool(default):
                settings[key] = flags.flag(key, default)
            case int(default):
                settings[key] = flags.count(key, default)
            case default:
                settings[key] = flags.number(key, default)
    return settings
