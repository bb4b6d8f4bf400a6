"""Checkpoints as people save them, and the ones that are refused."""

import logging
import shutil

import pytest
import torch
import transformers

import tiny
from saved_models import SCORED, assert_matches, edit_json, edit_tensors
from tiny import reference_model, worst_error
from transom import SamplingParams
from transom.errors import RequestError, StartupError
from transom.models.registry import describe


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder("gemma3_text"), tmp_path / "model")


def test_sharded_bfloat16_folder(load, tmp_path):
    tiny.save(tiny.tiny_model("gemma2").bfloat16(), tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches(load(tmp_path), reference_model(tmp_path))


def test_checkpoint_with_a_vision_tower(load, tmp_path):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    config = transformers.Gemma3Config(
        text_config=tiny.tiny_config("gemma3_text"), vision_config=vision, mm_tokens_per_image=4
    )
    model = tiny.randomised(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    assert_matches(load(tiny.save(model, tmp_path)), model)


@pytest.mark.parametrize(
    "prefix", ["", "language_model.model.", "model.language_model.", "_orig_mod.base_model.model.model."]
)
def test_tensor_prefixes(load, tiny_folder, folder, prefix):
    edit_tensors(folder, lambda tensors: {prefix + name.removeprefix("model."): t for name, t in tensors.items()})
    assert_matches(load(folder), reference_model(tiny_folder("gemma3_text")))


def test_a_saved_head_wins_over_a_tied_config(load, tmp_path):
    model = tiny.tiny_model("gemma3_text", tie_word_embeddings=False)
    edit_json(tiny.save(model, tmp_path) / "config.json", tie_word_embeddings=True)
    assert_matches(load(tmp_path), model)


def test_a_saved_copy_of_the_embedding_is_held_once(load, folder):
    alone = load(folder).engine.info.weight_bytes
    edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    assert load(folder).engine.info.weight_bytes == alone


def test_resized_vocabulary_with_a_stale_config(load, tmp_path):
    model = tiny.tiny_model("gemma3_text", vocab_size=tiny.VOCAB + 5)
    edit_json(tiny.save(model, tmp_path) / "config.json", vocab_size=tiny.VOCAB)
    llm = load(tmp_path)
    assert worst_error(model, llm.generate([2, tiny.VOCAB + 4, 9], SCORED)[0]) < 1e-3
    with pytest.raises(RequestError, match="not a token id"):
        llm.generate([tiny.VOCAB + 5])


def test_generation_config_gives_defaults_and_more_stop_ids(load, folder):
    edit_json(folder / "generation_config.json", eos_token_id=[77], top_k=1, do_sample=True, suppress_tokens=[80])
    llm = load(folder)
    for token in (77, tiny.IDS["<eos>"], tiny.IDS["<end_of_turn>"]):
        output = llm.generate("a", SamplingParams(logit_bias={token: 100}))[0].outputs[0]
        assert (output.token_ids, output.text, output.finish_reason) == ([token], "", "stop")
    default, greedy, wide = (
        llm.generate("a", SamplingParams(max_tokens=30, ignore_eos=True, logit_bias={80: 100}, **more))[0]
        .outputs[0]
        .token_ids
        for more in ({}, {"temperature": 0}, {"top_k": 0, "temperature": 5})
    )
    assert default == greedy != wide
    assert 80 not in default


def test_old_config_spellings_and_logged_defaults(caplog):
    old = {
        "model_type": "gemma3",
        "text_config": {
            "hidden_size": 2560,
            "intermediate_size": 10240,
            "num_hidden_layers": 34,
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            "sliding_window": 1024,
        },
    }
    with caplog.at_level(logging.INFO, "transom"):
        spec = describe(old)
    assert "head_dim=256" in caplog.text
    assert spec == describe(transformers.Gemma3Config(**old).to_dict())
    assert [layer.cache.name for layer in spec.layers].count("global") == 5
    assert spec.matrix_parameters == pytest.approx(3_880_263_168, rel=1e-3)


def test_files_saved_on_windows(load, folder):
    chat = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    clean = load(folder).chat(chat, SamplingParams(max_tokens=5, seed=0))
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load(folder).chat(chat, SamplingParams(max_tokens=5, seed=0)) == clean


def test_a_tokenizer_saved_with_truncation_on_does_not_truncate(load, folder):
    truncation = {"max_length": 4, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    edit_json(folder / "tokenizer.json", truncation=truncation)
    assert len(load(folder).encoder.encode("x" * 50).token_ids) == 51


def test_dummy_weights_need_only_a_config(load, folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    llm = load(tmp_path, load_format="dummy")
    assert len(llm.generate([2, 3], SamplingParams(max_tokens=4, ignore_eos=True))[0].outputs[0].token_ids) == 4
    with pytest.raises(RequestError, match="no tokenizer"):
        llm.generate("text")


def truncate(path, size):
    path.write_bytes(path.read_bytes()[:size])


def config_with(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def tensors_with(name, tensor):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors | {name: tensor})


REFUSALS = {
    "truncated or damaged": lambda folder: truncate(folder / "model.safetensors", -100),
    "tokenizer.json is truncated": lambda folder: truncate(folder / "tokenizer.json", 100),
    "config.json is not valid JSON": lambda folder: truncate(folder / "config.json", 100),
    "no config.json": lambda folder: (folder / "config.json").unlink(),
    "pickles": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "has only consolidated": lambda folder: (folder / "model.safetensors").rename(folder / "consolidated.safetensors"),
    "not valid Jinja": lambda folder: (folder / "chat_template.jinja").write_text("{% if %}"),
    "not UTF-8": lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}", encoding="utf-16"),
    "architecture 'mamba' is not supported": config_with(model_type="mamba"),
    "quantised with awq": config_with(quantization_config={"quant_method": "awq"}),
    "no hidden_size": config_with(drop=["hidden_size"]),
    "sliding_window = '512'": config_with(sliding_window="512"),
    "type 'yarn'": config_with(rope_scaling={"rope_type": "yarn"}),
    "attends both ways": config_with(use_bidirectional_attention=True),
    "lm_head.weight is missing": config_with(tie_word_embeddings=False),
    "has shape": config_with(intermediate_size=80),
    "needs .* GiB but the cpu has": config_with(hidden_size=2**20, intermediate_size=2**20),
    "no place, such as score.weight": tensors_with("score.weight", torch.zeros(2, 48)),
    "quantised to int8": tensors_with("model.norm.weight", torch.zeros(48, dtype=torch.int8)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_broken_folders_are_refused_in_one_sentence(load, folder, message):
    REFUSALS[message](folder)
    with pytest.raises(StartupError, match=message) as refusal:
        load(folder)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_model_len": 4097}, "past the 4096 tokens"),
        ({"kv_cache_memory_bytes": 100}, "holds no token"),
        ({"kv_cache_memory_bytes": "900TiB"}, "lower --kv-cache-memory-bytes"),
        ({"kv_cache_memory_bytes": "lots"}, "not a size"),
        ({"dtype": "float16"}, "not one of"),
        ({"max_num_seqs": 0}, "positive"),
    ],
)
def test_impossible_options(load, folder, flags, message):
    with pytest.raises(StartupError, match=message):
        load(folder, **flags)


def test_remote_code_is_never_run(load, folder):
    (folder / "evil.py").write_text("raise SystemExit('ran')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "evil.Config", "AutoModelForCausalLM": "evil.Model"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["evil.Tokenizer", None]})
    assert load(folder).generate("a", SamplingParams(max_tokens=1))[0].outputs[0].token_ids
