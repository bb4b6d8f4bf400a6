"""Builds a vision encoder and fills it from a checkpoint."""

import copy
import pkgutil
from collections.abc import Iterable, Iterator

import torch
import transformers
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from transom.errors import StartupError
from transom.loading.checkpoint import Checkpoint
from transom.loading.vision import tower_of
from transom.runner.encoders.encoder import Encoder
from transom.system.broken_torchvision import hide_broken_torchvision


def load_encoder(
    checkpoint: Checkpoint, tensors: Iterable[tuple[str, Tensor]] | None, device: torch.device, dtype: torch.dtype
) -> Encoder:
    """The checkpoint's encoder, on the device. With no tensors, its weights are random."""
    hide_broken_torchvision()
    encoder_class = pkgutil.resolve_name(tower_of(checkpoint).encoder)
    try:
        config = transformers.AutoConfig.for_model(**copy.deepcopy(checkpoint.config))
        with no_init_weights():  # so the weights' first memory is never touched
            encoder: Encoder = encoder_class(config)
    except Exception as error:  # transformers' checks raise many types
        raise _unusable(f"transformers cannot build it from config.json ({' '.join(str(error).split())})") from None
    unfilled = encoder.state_dict(keep_vars=True)
    # Nearly all of the bytes. They stay as narrow as they were saved, and are widened for each product.
    in_layers = {
        f"{name}.weight" for name, part in encoder.named_modules() if isinstance(part, nn.Linear) and ".layers." in name
    }
    for saved_name, tensor in _dummies(dict(unfilled)) if tensors is None else tensors:
        name = saved_name.removeprefix("model.")
        for old, new in encoder.renamed:
            name = new + name.removeprefix(old) if name.startswith(old) else name
        if (place := unfilled.pop(name, None)) is None:
            raise _unusable(f"it has no place for the checkpoint's tensor {saved_name}")
        if place.shape != tensor.shape or not tensor.is_floating_point():
            found = f"{tensor.dtype} {list(tensor.shape)}"
            raise _unusable(f"{saved_name} is {found}, where the config calls for floats of {list(place.shape)}")
        narrow = name in in_layers and tensor.itemsize < dtype.itemsize
        place.data = tensor.to(device, tensor.dtype if narrow else dtype, copy=True)
    if unfilled:
        raise _unusable(f"the checkpoint lacks {len(unfilled)} of its tensors, such as {min(unfilled)}")
    return encoder.to(device).eval().requires_grad_(False)


def _dummies(places: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    for name, place in places.items():
        if place.ndim == 0:  # a clipping bound, which starts open
            yield name, place
        else:
            yield name, torch.empty(place.shape).uniform_(-0.03, 0.03, generator=generator).bfloat16()


def _unusable(cause: str) -> StartupError:
    return StartupError(f"The vision tower cannot be loaded: {cause}. To serve text alone, add --language-model-only.")
