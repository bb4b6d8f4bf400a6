"""A family's one entry, from which all that is special to it is found."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from transom.description.spec import LayerSpec, ModelSpec
from transom.models.config import Config
from transom.models.decoder import Decoder, DraftModel
from transom.models.gguf_dialect import GgufDialect
from transom.models.interface import Weights
from transom.models.vision import VisionTower

USUAL_VISION_MODULES = ("vision_tower", "multi_modal_projector")


class ExpertLayout(enum.Enum):
    """How a family's safetensors hold its experts."""

    # A stack of `[experts, outputs, inputs]` with each expert's gate rows first, or a matrix for each expert.
    GATE_THEN_UP = enum.auto()
    # A stack whose gate and up outputs alternate. Unless it is MXFP4, it is `[experts, inputs, outputs]`.
    INTERLEAVED = enum.auto()


@dataclass(frozen=True, kw_only=True)
class OwnChatFormat:
    """A notation for tool calls and thoughts. It is offered to every model, since fine-tunes borrow templates."""

    template_sign: str  # text that only a template which writes this notation holds
    class_name: str  # a `ChatFormat`, as "module:Class"


@dataclass(frozen=True, kw_only=True)
class DrafterSupport:
    """A family's own drafters. Each function takes a drafter's spec and its whole config first."""

    model_types: tuple[str, ...]
    # With the target's spec: the drafter's layers as they see the target's cache. It refuses a pair that does not fit.
    match_layers: Callable[[ModelSpec, Config, ModelSpec], list[LayerSpec]]
    # With the drafter's weights and the target.
    build: Callable[[ModelSpec, Config, Weights, Decoder], DraftModel]


@dataclass(frozen=True, kw_only=True)
class Family:
    """All that sets one family of models apart. It never changes, and holds no tensor.

    Code that needs torch, or that lies in a package above this one, is given by name.
    """

    name: str  # its `model_type`, and its architecture in a GGUF file
    title: str  # in messages
    other_model_types: tuple[str, ...] = ()
    wrapper_types: tuple[str, ...] = ()  # whose `text_config` names the family; it is this one if that names none
    describe: Callable[[Config], ModelSpec]
    build: Callable[[ModelSpec, Weights], Decoder]

    stop_tokens: tuple[str, ...]  # by text, since configs often list only one of their ids
    needs_bos: bool = False
    chat_format: OwnChatFormat | None = None

    gain_offset: float = 0.0  # added to each norm weight that transformers saved
    expert_layout: ExpertLayout = ExpertLayout.GATE_THEN_UP
    vision_modules: tuple[str, ...] = USUAL_VISION_MODULES  # their tensors are a tower's, whether or not it is run
    skipped_modules: tuple[str, ...] = ()  # their tensors are never read
    gguf: GgufDialect | None = None

    towers: Mapping[str, VisionTower] = field(default_factory=dict)  # by the model type of the whole checkpoint
    drafter: DrafterSupport | None = None

    def is_vision_tensor(self, name: str) -> bool:
        return any(part in self.vision_modules for part in name.split("."))
