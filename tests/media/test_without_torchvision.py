"""No model needs torchvision, and one that is broken does no harm."""

import hashlib
import os
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest
from tiny_vision import data_url, photo

from transom.media_worker.unified_processor import UnifiedImageProcessor

# Of what transformers 5.27.1's Gemma4UnifiedImageProcessor gives with torchvision 0.28.0.
DIGESTS = {(90, 60): "1618f46393f9b5ee", (1700, 1100): "f6cd6049e3c4ef3e", (3, 900): "275176dcf7299ade"}
DESCRIBE_AN_IMAGE = """
import sys
import transformers  # as a host program may, before Transom can hide anything
from transom import LLM, SamplingParams

chat = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": sys.argv[1]}}]}]
for folder in sys.argv[2:]:
    llm = LLM(folder, device="cpu", dtype="float32", kv_cache_memory_bytes="32MiB")
    llm.chat(chat, SamplingParams(max_tokens=1))
"""


@pytest.mark.parametrize("size", DIGESTS)
def test_12bs_patches_are_transformers_own(size):
    width, height = size
    pixels = np.arange(height * width * 3) ** 2 % 251
    image = PIL.Image.fromarray(pixels.astype(np.uint8).reshape(height, width, 3))
    made = UnifiedImageProcessor(max_soft_tokens=70)(image, do_rescale=False, return_tensors="np")
    contents = made["pixel_values"].tobytes() + made["image_position_ids"].astype("<i8").tobytes()
    assert hashlib.sha256(contents).hexdigest()[:16] == DIGESTS[size]


def test_a_torchvision_that_does_not_import(vision_folder, tmp_path):
    (tmp_path / "torchvision.py").write_text('raise RuntimeError("operator torchvision::nms does not exist")')
    folders = [vision_folder(kind) for kind in ("gemma3", "causal", "unified")]
    done = subprocess.run(
        [sys.executable, "-c", DESCRIBE_AN_IMAGE, data_url(photo(0)), *folders],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "torchvision::nms" in done.stderr
