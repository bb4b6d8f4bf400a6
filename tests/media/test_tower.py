"""The vision tower against transformers' own image features."""

import copy
import dataclasses
import shutil
import threading

import pytest
import tiny_vision
import torch
from safetensors.torch import load_file, save_file
from tiny_vision import KINDS, data_url, photo, reference_inputs, user

from transom.errors import GenerationError, StartupError
from transom.loading.sources import open_source
from transom.options import EngineOptions
from transom.protocol.request import Scope
from transom.runner.encoders import tower as towers
from transom.sizing.planning import plan_server

CPU = torch.device("cpu")


def tower_of(folder, dtype=torch.float32):
    checkpoint, options = tiny_vision.opened(folder)
    return towers.load_tower(checkpoint, options, open_source(checkpoint), CPU, dtype)


def image_of(folder, seed=0):
    return tiny_vision.reader(folder).read([data_url(photo(seed))])[0].views[0]


def in_small_steps(tower, image):
    calls = 1
    while (rows := tower.work_on(image, Scope(), 0)) is None:
        calls += 1
    return rows, calls


@torch.no_grad()
def features(kind, seed=0, model=None):
    _, inputs = reference_inputs(kind, [user(photo(seed))])
    arguments = {key: inputs[key] for key in ("pixel_values", "image_position_ids") if key in inputs}
    return (model or tiny_vision.model(kind)).model.get_image_features(**arguments).pooler_output[0]


def close(rows, expected):
    torch.testing.assert_close(rows, expected, atol=1e-4, rtol=0)


def rewritten(folder, target, change):
    shutil.copytree(folder, target)
    save_file(change(load_file(folder / "model.safetensors")), target / "model.safetensors")
    return target


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("original_names", [True, False])
def test_features_match_transformers(kind, original_names, tmp_path):
    folder = tiny_vision.save(kind, tmp_path, save_original_format=original_names, max_shard_size="200KB")
    tower, image = tower_of(folder), image_of(folder)
    rows, calls = in_small_steps(tower, image)
    close(rows, features(kind))
    assert calls > (2 if kind == "unified" else 28)  # two blocks, each with at least seven products in two slices
    assert tower.work_on(image, Scope(), 0) is rows


def test_gemma3_as_released(vision_folder, tmp_path):
    """In bfloat16, with the tower one level down. Weights stay that narrow, and the sums are in float32."""

    def released(tensors):
        return {name.replace("tower.", "tower.vision_model."): tensor.bfloat16() for name, tensor in tensors.items()}

    folder = rewritten(vision_folder("gemma3"), tmp_path / "model", released)
    tower = tower_of(folder)
    rounded = copy.deepcopy(tiny_vision.model("gemma3")).bfloat16().float()
    close(tower.work_on(image_of(folder), Scope(), 60), features("gemma3", model=rounded))
    assert tower.nbytes < tower_of(vision_folder("gemma3")).nbytes


@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_activations_and_dummy_weights(vision_folder, kind):
    folder, expected = vision_folder(kind), features(kind)
    rows = tower_of(folder, torch.bfloat16).work_on(image_of(folder), Scope(), 60)
    assert rows.dtype == torch.bfloat16
    assert (rows - expected).norm() < 0.05 * expected.norm()
    dummy = towers.load_tower(*tiny_vision.opened(folder), None, CPU, torch.float32).work_on(
        image_of(folder), Scope(), 60
    )
    assert dummy.shape == expected.shape
    assert dummy.isfinite().all()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model.vision_tower.std_bias": None}, "lacks 1 of its tensors, such as vision_tower.std_bias"),
        ({"model.vision_tower.extra": torch.ones(2)}, "no place for the checkpoint's tensor model.vision_tower.extra"),
        ({"model.vision_tower.std_bias": torch.ones(2)}, r"floats of \[32\]"),
    ],
)
def test_a_tensor_unused_unfilled_or_misshapen_stops_the_load(vision_folder, tmp_path, change, words):
    def changed(tensors):
        return {name: tensor for name, tensor in (tensors | change).items() if tensor is not None}

    with pytest.raises(StartupError, match=words):
        tower_of(rewritten(vision_folder("two_way"), tmp_path / "model", changed))


def test_abandoning_and_failing_leave_the_tower_usable(vision_folder):
    folder = vision_folder("causal")
    tower, first, second = tower_of(folder), image_of(folder, 0), image_of(folder, 1)
    before = set(threading.enumerate())
    for _ in range(5):
        assert tower.work_on(first, Scope(), 0) is None
    close(tower.work_on(second, Scope(), 60), features("causal", 1))
    broken = dataclasses.replace(
        first, encoder_inputs=first.encoder_inputs | {"positions": first.encoder_inputs["positions"][:5]}
    )
    with pytest.raises(GenerationError, match="vision tower failed"):
        in_small_steps(tower, broken)
    close(tower.work_on(first, Scope(), 60), features("causal", 0))
    assert set(threading.enumerate()) <= before


def test_the_least_recently_used_result_is_dropped(vision_folder, monkeypatch):
    folder = vision_folder("gemma3")
    tower, images = tower_of(folder), [image_of(folder, seed) for seed in range(3)]
    monkeypatch.setattr(towers, "KEPT_BYTES", 2 * features("gemma3").nbytes)
    for index in (0, 1, 0, 2):
        tower.work_on(images[index], Scope(), 60)
    assert [tower.work_on(image, Scope(), 0) is not None for image in images] == [True, False, True]


@pytest.mark.parametrize("kind", tiny_vision.KINDS)
def test_plan_counts_the_tower(load, vision_folder, kind):
    def planned_and_loaded(**flags):
        options = EngineOptions(device="cpu", dtype="float32", **flags)
        plan = plan_server(str(vision_folder(kind)), options, memory=None, weight_format=None)
        return plan.footprint.weight_bytes, load(vision_folder(kind), **flags).engine.info.weight_bytes

    planned, loaded = planned_and_loaded()
    planned_text, loaded_text = planned_and_loaded(language_model_only=True)
    assert planned_text == loaded_text
    assert planned == pytest.approx(loaded, rel=0.01)


@pytest.mark.parametrize(("kind", "indivisible"), [("gemma3", True), ("causal", False)])
def test_only_an_indivisible_image_has_room_reserved(load, vision_folder, kind, indivisible):
    assert bool(load(vision_folder(kind)).engine.info.capacity.largest_span) == indivisible


def test_results_are_not_shared_between_scopes(vision_folder):
    folder = vision_folder("gemma3")
    tower, image = tower_of(folder), image_of(folder)
    tower.work_on(image, Scope("a"), 60)
    assert [tower.work_on(image, Scope(salt), 0) is not None for salt in ("a", "b", None)] == [True, False, False]
