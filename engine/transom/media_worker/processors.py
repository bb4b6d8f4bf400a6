"""Opens a model's image processor."""

from typing import Any

from transom.loading.vision import UNIFIED_PROCESSOR, Vision
from transom.system.broken_torchvision import hide_broken_torchvision


def open_processor(vision: Vision) -> Any:
    """One of transformers' image processors, or a subclass of one."""
    hide_broken_torchvision()
    if vision.processor == UNIFIED_PROCESSOR:
        from transom.media_worker.unified_processor import UnifiedImageProcessor

        return UnifiedImageProcessor.from_dict(dict(vision.settings))
    import transformers

    return getattr(transformers, vision.processor).from_dict(dict(vision.settings))
