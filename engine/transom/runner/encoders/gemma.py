"""Gemma's vision towers and projectors, as transformers builds them, without their text models."""

from typing import Any

import transformers
from torch import Tensor

from transom.runner.encoders.encoder import Encoder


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
