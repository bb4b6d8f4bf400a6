"""transformers' vision towers and projectors, without their text models. Parts keep transformers' names."""

from typing import Any

import transformers
from torch import Tensor, nn


class Encoder(nn.Module):
    """From one image's pixels, channels last, and its patches' positions, to `[tokens, text hidden size]`."""

    renamed: tuple[tuple[str, str], ...] = ()  # prefixes as publishers save them, and as they are here


class Gemma3Encoder(Encoder):
    def __init__(self, config: Any) -> None:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        super().__init__()
        self.vision_tower = transformers.AutoModel.from_config(config.vision_config, attn_implementation="sdpa")
        self.multi_modal_projector = Gemma3MultiModalProjector(config)
        if not hasattr(self.vision_tower, "vision_model"):  # older releases of transformers nest it as publishers do
            self.renamed = (("vision_tower.vision_model.", "vision_tower."),)

    def forward(self, pixels: Tensor, positions: None) -> Tensor:
        hidden = self.vision_tower(pixel_values=pixels.permute(2, 0, 1)[None]).last_hidden_state
        rows: Tensor = self.multi_modal_projector(hidden)[0]
        return rows


class Gemma4Encoder(Encoder):
    def __init__(self, config: Any) -> None:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

        super().__init__()
        self.vision_tower = transformers.AutoModel.from_config(config.vision_config, attn_implementation="sdpa")
        self.embed_vision = Gemma4MultimodalEmbedder(config.vision_config, config.text_config)

    def forward(self, pixels: Tensor, positions: Tensor) -> Tensor:
        rows: Tensor = self.embed_vision(self.vision_tower(pixels[None], positions[None]).last_hidden_state)
        return rows


class Gemma4UnifiedEncoder(Encoder):
    renamed = (
        ("embed_vision.embedding_projection.", "embed_vision.multimodal_embedder.embedding_projection."),
        ("vision_embedder.", "embed_vision."),
    )

    def __init__(self, config: Any) -> None:
        from transformers.models.gemma4_unified.modeling_gemma4_unified import Gemma4UnifiedVisionEmbedder

        super().__init__()
        self.embed_vision = Gemma4UnifiedVisionEmbedder(config.vision_config, config.text_config)

    def forward(self, pixels: Tensor, positions: Tensor) -> Tensor:
        rows: Tensor = self.embed_vision(pixels[None], positions[None], return_dict=True).pooler_output[0]
        return rows


ENCODERS: dict[str, type[Encoder]] = {
    "gemma3": Gemma3Encoder,
    "gemma4": Gemma4Encoder,
    "gemma4_unified": Gemma4UnifiedEncoder,
}
