import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

from serving import COMMAND, refusal
from tiny import random_prompt
from transom import SamplingParams
from transom.description.devices import CPU
from transom.errors import StartupError
from transom.loading.checkpoint import built_in_shapes
from transom.options import EngineOptions
from transom.runner.device import measure_memory
from transom_server.cli.main import main

MIB = 2**20
# Published parameter counts, global bytes per token, and one window of all local layers in MiB.
SHAPES = {
    "gemma-2-2b": (2_614_341_888, 53_248, 208),
    "gemma-2-9b": (9_241_705_984, 172_032, 672),
    "gemma-2-27b": (27_227_128_320, 188_416, 736),
    "gemma-3-270m": (268_098_176, 3_072, 7.5),
    "gemma-3-1b": (999_885_952, 4_096, 11),
    "gemma-3-4b": (3_880_263_168, 20_480, 116),
    "gemma-3-12b": (11_766_034_176, 65_536, 320),
    "gemma-3-27b": (27_009_346_304, 81_920, 416),
    "gemma-3n-e2b": (4_435_182_688, 8_192, 16),
    "gemma-3n-e4b": (6_835_235_568, 8_192, 16),
    "gemma-4-e2b": (4_628_569_344, 6_144, 6),
    "gemma-4-e4b": (7_463_013_376, 16_384, 20),
    "gemma-4-12b": (11_907_350_272, 10_240, 320),
    "gemma-4-26b-a4b": (25_233_141_760, 12_800, 200),
    "gemma-4-31b": (30_697_345_280, 51_200, 800),
    "gpt-oss-20b": (20_914_757_184, 24_576, 3),
    "ministral-8b-2410": (8_019_808_256, 36_864, 3_456),
    "ministral-3-8b": (8_489_553_920, 139_264, 0),
    "llama-4-scout": (107_769_861_120, 49_152, 1_152),
    "kimi-linear-48b": (49_122_675_072, 8_064, 40),
}
EXPERTS = 24 * 32 * 3 * 2880 * 2880  # in MXFP4, of which each 32 take 18 bytes in memory
GPT_OSS_BYTES = 2 * (SHAPES["gpt-oss-20b"][0] - EXPERTS) + EXPERTS * 18 // 32


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["transom", "plan", *map(str, arguments)])
        capsys.readouterr()
        main()
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return run


@pytest.mark.parametrize("shape", built_in_shapes())
def test_every_shape(run, shape):
    parameters, global_bytes, window_mib = SHAPES[shape]
    report = run(shape, "--json")
    longest = report["contexts"][-1]
    exact = longest["context"] * global_bytes + window_mib * MIB
    assert exact <= longest["hybrid_bytes"] <= exact * 1.053 + 2 * report["page_bytes"]
    weight_bytes = GPT_OSS_BYTES if shape == "gpt-oss-20b" else 2 * parameters
    assert report["weight_bytes"] == pytest.approx(weight_bytes, rel=0.02)
    assert report["servable"] != shape.startswith(("llama-4", "kimi"))
    assert ("cannot serve" in run(shape)) != report["servable"]


def test_known_answers(run, tmp_path):
    config = built_in_shapes()["gemma-3-27b"] | {"num_hidden_layers": 60, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for model in (tmp_path, tmp_path / "config.json"):
        (plan,) = run(model, "--context", 131_072, "--json")["contexts"]
        assert [round(plan[key] / 1e9, 1) for key in ("uniform_bytes", "hybrid_bytes")] == [32.2, 5.6]
        assert round(plan["prefill_attention_cut"], 1) == 5.6
    (plan,) = run("gemma-2-9b", "--context", 8192, "--json")["contexts"]
    assert round(plan["hybrid_bytes"] / plan["uniform_bytes"], 2) == 0.75


def test_gemma_4_in_both_spellings_and_with_an_8_bit_cache(run, tmp_path):
    flags = ["--kv-cache-memory-bytes", "40GiB", "--context", 8192, "--context", 32_768, "--context", 131_072, "--json"]
    values = {key: value for key, value in built_in_shapes()["gemma-4-31b"].items() if key != "model_type"}
    transformers.AutoConfig.for_model("gemma4_text", **values).save_pretrained(tmp_path)
    for model in ("gemma-4-31b", tmp_path):
        assert [plan["max_sequences"] for plan in run(model, *flags)["contexts"]] == [33, 16, 5]
    assert 60 < run("gemma-4-31b", "--kv-cache-dtype", "int8", *flags)["contexts"][0]["max_sequences"] <= 67


@pytest.mark.parametrize(("model_type", "ratio"), [("mistral", 0.25), ("qwen2", 1), ("gpt2", 1), ("cohere2", 0.44)])
def test_other_configs(run, tmp_path, model_type, ratio):
    transformers.AutoConfig.for_model(model_type, max_position_embeddings=16_384).save_pretrained(tmp_path)
    plan = run(tmp_path, "--json")["contexts"][-1]
    assert plan["hybrid_bytes"] / plan["uniform_bytes"] == pytest.approx(ratio, abs=0.01)


def test_a_quantised_gemma_keeps_its_familys_layer_pattern(run, tmp_path):
    config = built_in_shapes()["gemma-2-9b"] | {"quantization_config": {"quant_method": "awq"}}
    del config["sliding_window_pattern"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = run(tmp_path, "--json")
    assert report["contexts"] == run("gemma-2-9b", "--json")["contexts"]
    assert "awq" in report["obstacle"]


def test_a_gpu_keeps_to_its_share(run, monkeypatch):
    for name in ("synchronize", "empty_cache", "memory_reserved", "max_memory_reserved", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (79 << 30, 80 << 30))
    card = SimpleNamespace(device=torch.device("cuda"))
    for share, sequences in [(0.9, 18), (1.0, 24)]:
        flags = ["--memory", "80GiB", "--gpu-memory-utilization", share, "--context", 8192]
        report = run("gemma-3-27b", *flags, "--json")
        taken = sum(report[key] for key in ("kv_cache_bytes", "weight_bytes", "working_bytes", "page_bytes"))
        assert taken == measure_memory(card, EngineOptions(gpu_memory_utilization=share)).free
        assert report["contexts"][0]["max_sequences"] == sequences


def test_serve_takes_what_is_planned_and_advised_on_a_cpu(run, load, tiny_folder, monkeypatch):
    folder = tiny_folder("gemma3_text")
    flags = ["--memory", CPU.runtime_bytes + 64 * MIB, "--device", "cpu", "--dtype", "float32", "--max-num-seqs", 9]
    report = run(folder, *flags, "--json")
    advised = int(re.search(r"--kv-cache-memory-bytes (\d+)", run(folder, *flags))[1])

    def capacity(cache_bytes):
        free = iter([64 * MIB, 64 * MIB - report["weight_bytes"]])  # before the weights load, and after
        monkeypatch.setattr("transom.system.host.available_memory", lambda: next(free))
        return load(folder, kv_cache_memory_bytes=cache_bytes, max_num_seqs=9).engine.info.capacity

    unasked = capacity(None)
    assert unasked.pages == report["kv_cache_bytes"] // report["page_bytes"]
    assert unasked.max_sequences == report["contexts"][0]["max_sequences"]
    assert capacity(advised).pages > unasked.pages
    with pytest.raises(StartupError, match="lower --kv-cache-memory-bytes"):
        capacity(advised + 1)


@pytest.mark.parametrize(
    ("arguments", "fits"),
    [
        (["gemma-3-27b"], False),
        (["gemma-3-27b", "--weight-format", "w4a16"], True),
        (["gemma-3-27b", "--weight-format", "q4_k_m"], True),
        (["gemma-3-27b", "--tensor-parallel-size", 4], True),
        (["gpt-oss-20b"], True),
    ],
)
def test_what_fits_in_24_gib(run, arguments, fits):
    assert ("does not fit" not in run(*arguments, "--memory", "24GiB")) == fits


@pytest.mark.parametrize("context", [20, 100, 333])
def test_max_sequences_is_what_the_engine_runs_at_once(run, load, tiny_folder, monkeypatch, context):
    folder = tiny_folder("gemma3_text")
    report = run(folder, "--kv-cache-memory-bytes", "1MiB", "--dtype", "float32", "--context", context, "--json")
    fit = report["contexts"][0]["max_sequences"]

    def peak_and_preemptions(count):
        llm, batches = load(folder, kv_cache_memory_bytes="1MiB", max_num_batched_tokens=512, spec_method="none"), []
        step = llm.engine.step
        monkeypatch.setattr(llm.engine, "step", lambda: batches.append(events := step()) or events)
        llm.generate(
            [random_prompt(8, seed) for seed in range(count)], SamplingParams(max_tokens=context - 8, ignore_eos=True)
        )
        return len(batches[-1]), llm.engine.stats().preemptions

    assert peak_and_preemptions(fit) == (fit, 0)
    assert peak_and_preemptions(fit + 1)[1] > 0


def test_a_plot(run, tmp_path):
    run("gemma-3-27b", "--plot", tmp_path / "plan.svg")
    assert all(label in (tmp_path / "plan.svg").read_text() for label in ("hybrid", "all layers global"))


def test_refusals():
    assert "past the 8192 tokens" in refusal("plan", "gemma-2-2b", "--context", 10_000)
    assert "not both" in refusal("plan", "gemma-2-2b", "--memory", "1GiB", "--kv-cache-memory-bytes", "1GiB")
    assert "folder that exists" in refusal("plan", "gemma-2-2b", "--plot", "/absent/plan.png")
    assert "--load-format dummy" in refusal("serve", "gemma-3-270m", "--port", 0)


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "plan", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("argument", ["gemma-4-31b", "gpt-oss-20b", "--help"])
def test_planning_imports_nothing_heavy(argument):
    assert not {"torch", "transformers", "numpy"} & imported_by(argument)


def test_planning_a_gguf_file_imports_no_torch(real_gemma):
    assert not {"torch", "transformers"} & imported_by(real_gemma)
