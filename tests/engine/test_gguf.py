"""GGUF files, as llama.cpp and Ollama write them."""

import os
from pathlib import Path
from unittest import mock

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import tiny
from gguf_writing import round_as_gguf, set_keys, write_gguf
from saved_models import assert_matches, opened, read_whole, source_of
from transom import SamplingParams
from transom.errors import StartupError
from transom.frontend.tokenizer.gguf_vocabulary import gguf_vocabulary
from transom.loading import hub
from transom.loading.gguf.block_types import BLOCK_TYPES
from transom.loading.gguf.file import GgufFile
from transom_kernels.quantised import Quantised, dense

# What a GGUF file cannot record must be as in the released models.
GEMMA3 = {"query_pre_attn_scalar": 24, "num_hidden_layers": 7, "layer_types": None}
SHAPES = {"gemma2": {"query_pre_attn_scalar": 24}, "gemma3_text": GEMMA3, "llama": {}}
DEQUANTISABLE = [Type.F32, Type.F16, *gguf.quants._type_traits]


@pytest.fixture(scope="module")
def gemma2():
    return tiny.tiny_model("gemma2", **SHAPES["gemma2"])


@pytest.mark.parametrize("family", SHAPES)
def test_gguf_equals_safetensors(load, tmp_path, family):
    model = tiny.tiny_model(family, **SHAPES[family])
    from_file, from_folder = load(write_gguf(model, tmp_path / "model.gguf")), load(tiny.save(model, tmp_path))
    assert_matches(from_file, model)
    chat = [{"role": "user", "content": "the singer in a tent, é\n<eos>"}]
    params = SamplingParams(max_tokens=20, seed=3)
    assert from_file.chat(chat, params) == from_folder.chat(chat, params)


@pytest.mark.parametrize("kind", DEQUANTISABLE, ids=lambda kind: kind.name)
def test_random_blocks_read_as_the_gguf_package_dequantises_them(gemma2, tmp_path, kind):
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    raw = np.random.default_rng(0).integers(0, 256, (3, 20, 512 // block * block_bytes), np.uint8)
    path = write_gguf(gemma2, tmp_path / "m.gguf", lambda writer: writer.add_tensor("stack", raw, raw_dtype=kind))
    with np.errstate(all="ignore"):  # some random scales are not finite
        expected, source = torch.from_numpy(gguf.dequantize(raw, kind).copy()), source_of(path)
        rows, ids = source.read("stack", 7, 45), torch.tensor([59, 0, 21, 21])
        pairs = [(read_whole(source, "stack"), expected), (source.lookup("stack")(ids), expected.flatten(0, 1)[ids])]
    for found, wanted in pairs:
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
    assert isinstance(rows, Quantised) == (kind.name in BLOCK_TYPES)
    if isinstance(rows, Quantised):
        form, span = rows.format, 2**rows.format.bits
        lowest = 0 if form.offsets or form.levels else -span // 2
        assert (rows.codes.min(), rows.codes.max()) == (lowest, lowest + span - 1)
        assert rows.scales.dtype == form.scale_dtype
        assert all(steps is None or steps.dtype == torch.int8 for steps in (rows.steps, rows.offset_steps))


def test_bfloat16_is_not_widened(gemma2, tmp_path):
    source = source_of(write_gguf(gemma2, tmp_path / "m.gguf", quantise=Type.BF16))
    rows = dense(source.read("embed_tokens.weight", 0, tiny.VOCAB))
    assert rows.dtype == torch.bfloat16
    assert torch.equal(rows, gemma2.model.embed_tokens.weight.bfloat16())


@pytest.mark.parametrize("family", ["gemma2", "llama"])
def test_quantised_gguf(load, tmp_path, family):
    model = tiny.tiny_model(family, hidden_size=64, intermediate_size=96, **SHAPES[family])
    path = write_gguf(model, tmp_path / "model.gguf", quantise=Type.Q4_0)
    assert_matches(load(path), round_as_gguf(model, Type.Q4_0))


def test_a_table_is_still_read_after_its_file_is_replaced(gemma2, tmp_path):
    path = write_gguf(gemma2, tmp_path / "m.gguf")
    rows_of = source_of(path).lookup("embed_tokens.weight")
    path.unlink()
    path.write_bytes(b"another")
    assert torch.equal(rows_of(torch.tensor([9, 3])), gemma2.model.embed_tokens.weight[[9, 3]])
    assert rows_of(torch.tensor([], dtype=torch.int32)).shape == (0, 48)
    with pytest.raises(IndexError):
        rows_of(torch.tensor([tiny.VOCAB]))


def test_any_part_of_a_split_file_may_be_named(load, gemma2, tmp_path):
    write_gguf(gemma2, tmp_path / "m.gguf", split_max_tensors=20, small_first_shard=True)
    first, second, *_, last = sorted(tmp_path.iterdir())
    assert opened(first).spec == opened(last).spec
    llm = load(second)
    assert_matches(llm, gemma2)
    assert llm.encoder.encode(" the").token_ids == [2, tiny.IDS["▁the"]]
    last.rename(tmp_path / "renamed.gguf")
    with pytest.raises(StartupError, match=f"{last.name} is missing"):
        opened(first)
    with pytest.raises(StartupError, match="is one of 4 parts"):
        opened(tmp_path / "renamed.gguf")


@pytest.mark.parametrize(
    ("quant", "wanted"),
    [
        ("f16", ["F16/gemma-4-it-F16-00001-of-00002.gguf", "F16/gemma-4-it-F16-00002-of-00002.gguf"]),
        ("Q8_0", ["gemma-4-it-Q8_0.gguf"]),
        ("BF16", []),
    ],
)
def test_a_hub_quant_is_all_parts_of_the_model_and_nothing_beside_it(quant, wanted):
    companions = ["mmproj-F16.gguf", "mmproj-BF16.gguf", "mtp-Q8_0.gguf", "MTP/g-Q8_0.gguf", "assistant.Q8_0.gguf"]
    names = [*companions, "gemma-4-it-Q8_0.gguf", *(f"F16/gemma-4-it-F16-0000{n}-of-00002.gguf" for n in (2, 1))]
    info = huggingface_hub.ModelInfo(id="org/gemma-4-it", siblings=[{"rfilename": name} for name in names])
    with (
        mock.patch("huggingface_hub.model_info", return_value=info),
        mock.patch("huggingface_hub.hf_hub_download", side_effect=lambda _, name, revision: name) as download,
    ):
        if wanted:
            assert hub.download_gguf("org/gemma-4-it", quant, None) == Path(wanted[0])
        else:
            with pytest.raises(StartupError, match=r"among: F16/gemma-4-it-F16-00001-of-00002.gguf, gemma-4-it-Q8_0"):
                hub.download_gguf("org/gemma-4-it", quant, None)
    assert [call.args[1] for call in download.call_args_list] == wanted


def test_gemma_gets_one_bos_whatever_the_gguf_says(load, gemma2, tmp_path):
    llm = load(write_gguf(gemma2, tmp_path / "m.gguf", lambda writer: writer.add_add_bos_token(False)))
    assert [llm.encoder.encode(text).token_ids.count(2) for text in ("a", "<bos>a", "<bos><bos>a")] == [1, 1, 1]


@pytest.mark.parametrize(("layers", "factor", "cap"), [(26, 1.0, 30.0), (34, 8.0, None)], ids=["1b", "4b"])
def test_ollamas_gemma3(load, tmp_path, layers, factor, cap):
    """Its 4B leaves out the RoPE scaling, and its 1B gives a cap that the model lacks."""
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
        "full_attention": {"rope_type": "linear", "factor": factor, "rope_theta": 5e5},
    }
    model = tiny.tiny_model("gemma3_text", **GEMMA3 | {"num_hidden_layers": layers, "rope_parameters": rope})
    edit = set_keys(
        gemma3__rope__freq_base=None,
        gemma3__rope__scaling__type=None,
        gemma3__rope__scaling__factor=None,
        gemma3__attention__layer_norm_rms_epsilon=None,
        gemma3__rope__global__freq_base=5e5,
        gemma3__rope__local__freq_base=2e4,
        gemma3__final_logit_softcapping=cap,
        tokenizer__ggml__eos_token_ids=[1, 77],
    )
    tower = dict.fromkeys(["v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"], np.ones((4, 4), np.float32))
    path = write_gguf(model, tmp_path / "sha256-0a1b", edit, rewrite=tower.__or__)
    assert_matches(load(path), model)
    assert opened(path).stop_ids == {1, 77}


def test_ollamas_spelling_of_gemmas_vocabulary(real_gemma, gemma2, tmp_path):
    """Pieces that are matched whole keep SentencePiece's score of 0 and its ▁, and are called ordinary."""
    saved = GgufFile(Path(real_gemma)).metadata
    entries = zip(*(saved[f"tokenizer.ggml.{key}"] for key in ("tokens", "scores", "token_type")), strict=True)
    pieces, scores, kinds = zip(
        *((piece.replace(" ", "▁"), 0.0, 1) if kind == 4 else (piece, score, kind) for piece, score, kind in entries),
        strict=True,
    )
    edit = set_keys(
        tokenizer__ggml__tokens=list(pieces), tokenizer__ggml__scores=list(scores), tokenizer__ggml__token_type=[*kinds]
    )
    text = "<table><td>a  b</td>\n\n\n       indented\t\t\tthe <b>end</b> "
    ollamas, usual = (
        gguf_vocabulary(p).tokenizer for p in (write_gguf(gemma2, tmp_path / "b", edit), Path(real_gemma))
    )
    assert ollamas.encode(text).ids == usual.encode(text).ids
    assert ollamas.decode(ollamas.encode(text).ids) == text


def test_gemma4s_real_vocabulary_splits_text_as_llama_cpp_does():
    if not (path := os.environ.get("TRANSOM_TEST_GEMMA4_VOCAB")):
        pytest.skip("set TRANSOM_TEST_GEMMA4_VOCAB to llama.cpp's ggml-vocab-gemma-4.gguf")
    tokenizer = gguf_vocabulary(Path(path)).tokenizer
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert [tokenizer.encode(text).ids for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts
    assert tokenizer.encode('<|turn>a<|"|><turn|>').ids == [105, 236746, 52, 106]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (set_keys(general__architecture="clip"), "is an image projector"),
        (set_keys(general__architecture="mistral3"), "'mistral3' is not supported as GGUF"),
        (set_keys(gemma2__expert_count=8), "with experts"),
        (set_keys(gemma2__block_count=None), "no gemma2.block_count"),
    ],
)
def test_other_files_are_refused_by_name(gemma2, tmp_path, edit, message):
    with pytest.raises(StartupError, match=message):
        opened(write_gguf(gemma2, tmp_path / "m.gguf", edit))


@pytest.mark.parametrize("size", [0, 10, 300, 9000, -40])
def test_truncated_gguf(gemma2, tmp_path, size):
    path = write_gguf(gemma2, tmp_path / "model.gguf")
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(StartupError, match="truncated or damaged"):
        opened(path)
