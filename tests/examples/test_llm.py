"""The Llama example against transformers, and its commands."""

import io
import json
import shutil
import sys
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import dragonc
from examples.llm import benchmark, chat, console
from examples.llm.checkpoint import DEFAULT_MODEL, CheckpointError, Config, locate, read_tensors
from examples.llm.devices import WebGpu, open_device
from examples.llm.model import SOURCE, Llama
from examples.llm.weights import GROUP, prepare
from tests.support.llama import reference_logits, save_tiny_model

PROMPT = list(b"A prompt that is longer than one piece.")
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


class Eager:
    """A device for the targets that run on the CPU. It counts its replays."""

    def __init__(self, target="interp"):
        self.target, self.replays = target, 0

    upload = read = staticmethod(np.array)
    write = staticmethod(np.copyto)

    def record(self, calls):
        def replay():
            self.replays += 1
            return calls()

        return replay


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "modèle")


def llama_in(folder, device, context=64, int4=False, dtype="bfloat16", **options):
    config = Config.read(folder)
    return Llama(config, prepare(config, read_tensors(folder, config), int4, dtype), device, context, **options)


def continued(llama, prompt, count, **options):
    """The tokens that follow, and the logits that each was drawn from."""
    steps = [(token, llama.logits()) for token in islice(llama.generate(prompt, **options), count)]
    return [token for token, _ in steps], np.stack([logits for _, logits in steps])


def errors(folder, llama, prompt, count):
    """The tokens, and each step's largest error against transformers in f32: the model's, and transformers' in bf16."""
    tokens, logits = continued(llama, prompt, count)
    exact, rounded = (
        reference_logits(folder, prompt + tokens[:-1], dtype)[-count:] for dtype in (torch.float32, torch.bfloat16)
    )
    assert tokens == logits.argmax(1).tolist()
    return tokens, np.abs(logits - exact).max(1), np.abs(rounded - exact).max(1)


def as_int4_sees_it(folder):
    """Replaces the checkpoint's matrices by the values of their codes, and returns the model with those codes."""
    config, path = Config.read(folder), folder / "model.safetensors"
    tensors = read_tensors(folder, config)
    unpacked = {}
    for name, array in tensors.items():
        if array.ndim == 2:
            codes, *grid = dragonc.quantize_affine(array, 4, GROUP)
            scales, biases = (part.astype(np.float32).repeat(GROUP, 1) for part in grid)
            array = dragonc.unpack(codes, "u4") * scales + biases
        unpacked[name] = torch.tensor(array.astype(np.float32))
    save_file(unpacked, path, {"format": "pt"})
    return config, prepare(config, tensors, int4=True)


def test_the_real_model_matches_transformers():
    folder = locate(DEFAULT_MODEL)
    tokenizer = chat.read_tokenizer(folder, Config.read(folder))
    # A software adapter takes seconds for each token, padding included.
    llama = llama_in(folder, WebGpu(), piece=4)
    tokens, ours, theirs = errors(folder, llama, tokenizer.encode("The capital of France is"), 4)
    assert tokenizer.decode(tokens).startswith(" Paris")
    assert ours.max() < theirs.min() < 1


@pytest.mark.parametrize(
    ("target", "changes"),
    [
        ("triton", {}),
        ("interp", {"tie_word_embeddings": False, "head_dim": 24, "num_key_value_heads": 4, "shard": "40kB"}),
        ("interp", {"rope_parameters": LLAMA3_ROPE, "dtype": torch.float32, "rms_norm_eps": 0.01}),
    ],
)
def test_tiny_models_match_transformers_in_f32(tmp_path, target, changes):
    folder = save_tiny_model(tmp_path, **changes)
    _, ours, _ = errors(folder, llama_in(folder, Eager(target), dtype="float32"), PROMPT, 2)
    assert ours.max() < 1e-4


def test_int4_matches_transformers_on_the_same_codes(copy):
    config, weights = as_int4_sees_it(copy)
    _, ours, theirs = errors(copy, Llama(config, weights, WebGpu(), 16, piece=2), PROMPT[:6], 3)
    assert ours.max() < theirs.max()


@pytest.mark.gpu
@pytest.mark.parametrize("int4", [False, True], ids=["bf16", "int4"])
@pytest.mark.parametrize("target", ["triton", "wgsl"])
def test_layers_of_the_real_size_with_a_full_cache(tmp_path, target, int4):
    sizes = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536}
    folder = save_tiny_model(tmp_path, **sizes, vocab_size=49152, max_position_embeddings=2048, initializer_range=0.05)
    config = Config.read(folder)
    weights = as_int4_sees_it(folder)[1] if int4 else prepare(config, read_tensors(folder, config))
    llama = Llama(config, weights, open_device(target), 2048)
    for length in (70, 2045):
        _, ours, theirs = errors(folder, llama, np.random.default_rng(0).integers(49152, size=length).tolist(), 4)
        assert ours.max() < theirs.max()


def test_only_the_new_end_of_a_prompt_is_read(tiny):
    llama = llama_in(tiny, Eager(), piece=8)
    answer, _ = continued(llama, PROMPT, 3)
    for prompt, pieces in ((PROMPT + answer + [1, 2], 1), (PROMPT[:20] + [7] * 10, 2), (PROMPT[:5], 0)):
        llama.device.replays = 0
        _, logits = continued(llama, prompt, 1)
        assert llama.device.replays == pieces + 1
        np.testing.assert_allclose(logits, continued(llama_in(tiny, Eager()), prompt, 1)[1], atol=1e-5)


def test_generation_ends_when_the_cache_is_full(tiny):
    llama = llama_in(tiny, Eager(), context=8)
    assert len(list(llama.generate(PROMPT[:6]))) == 3
    with pytest.raises(ValueError, match="a prompt has 1 to 8 tokens, not 9"):
        next(llama.generate(PROMPT[:9]))


def draws(target, logits, temperature, count):
    sample, token, at = dragonc.load(SOURCE)["sample"].compile(target), np.int32([0]), np.array(0, np.int32)
    drawn = [sample(logits[None], temperature, 7, token, at, K=3) or int(token[0]) for _ in range(count)]
    assert at == count
    return drawn


def test_sampling_follows_the_softmax_of_the_likeliest():
    logits = np.float32([0, 2, -np.inf, 1, 3, 0.9])
    counts = np.bincount(draws("interp", logits, 2.0, 1000), minlength=6)
    wanted = np.exp(logits / 2) * (logits >= 1)
    np.testing.assert_allclose(counts / 1000, wanted / wanted.sum(), rtol=0.15)
    assert set(draws("interp", logits, 0.0, 20)) == {4}
    for target in ("triton", "wgsl"):
        assert draws(target, logits, 2.0, 12) == draws("interp", logits, 2.0, 12)


def run(monkeypatch, module, *arguments, typed=""):
    """Runs the module's command on the interpreter, and returns its exit status or its message."""
    name = module.__name__.rpartition(".")[2]
    monkeypatch.setattr(module, "open_device", lambda target: Eager())
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    with pytest.raises(SystemExit) as ended:
        console.run(getattr(module, name))
    return ended.value.code


def test_a_chat_remembers_what_fits(tiny, monkeypatch, capsys):
    prompts, generate = [], Llama.generate
    monkeypatch.setattr(Llama, "generate", lambda self, p, *rest: prompts.append(p) or generate(self, p, *rest))
    typed = f"héllo\n\nagain\n{'x' * 200}\n{'y' * 60}\n"
    assert run(monkeypatch, chat, tiny, "--count", 4, "--temperature", 0, typed=typed) == 0
    tokenizer, (out, err) = chat.read_tokenizer(tiny, Config.read(tiny)), capsys.readouterr()
    first, second, last = map(tokenizer.decode, prompts)
    answer = out.split("\n")[0]
    assert first == "<start>user\nhéllo<end><start>assistant\n"
    assert second == f"{first}{answer}<end><start>user\nagain<end><start>assistant\n"
    assert "héllo" not in last and "again" in last and "xx" not in last
    assert "That takes 218 tokens, and --context is 128." in err


def test_an_answer_ends_at_a_stop_token(copy, monkeypatch, capsys):
    (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(258))}))
    assert run(monkeypatch, chat, copy, typed="hello\n") == 0
    assert capsys.readouterr().out == "\n"


def test_the_benchmark_runs(tiny, monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "SMOL_LM2", replace(Config.read(tiny), layers=1))
    assert run(monkeypatch, benchmark, "--context", 128) == 0
    assert "a prompt of 64 tokens" in capsys.readouterr().out


def test_the_benchmark_has_the_real_shapes():
    assert replace(Config.read(locate(DEFAULT_MODEL)), stop_tokens=()) == benchmark.SMOL_LM2


def test_a_configuration_with_a_byte_order_mark_and_crlf(tiny, copy):
    path = copy / "config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Config.read(copy) == Config.read(tiny)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2', and only 'llama' is supported"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantised already"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "rope_type is 'linear'"),
        ({"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "must cover whole heads"),
        ({"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        ({"num_attention_heads": 0}, "config.json: "),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 3}, "lacks 9 of the model's tensors, such as model.layers.2."),
        ({"num_hidden_layers": 1}, "config.json does not describe"),
        ({"intermediate_size": 128}, "but config.json gives"),
    ],
)
def test_an_unsupported_configuration_is_refused(copy, monkeypatch, changes, message):
    path = copy / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert message in run(monkeypatch, chat, copy)


@pytest.mark.parametrize(
    ("name", "kept", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", 20, "config.json is not JSON"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", 50_000, "model.safetensors is truncated"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", 20, "cannot be read"),
        ("chat_template.jinja", None, "has no chat template"),
        ("chat_template.jinja", 20, "chat template failed"),
    ],
)
def test_a_missing_or_truncated_file_is_named(copy, monkeypatch, name, kept, message):
    path = copy / name
    path.unlink() if kept is None else path.write_bytes(path.read_bytes()[:kept])
    assert message in run(monkeypatch, chat, copy, typed="hello\n")


def test_weights_that_cannot_be_used_are_refused(tmp_path, copy):
    narrow = save_tiny_model(tmp_path / "narrow", intermediate_size=40)
    with pytest.raises(CheckpointError, match=r"int4 needs rows of a multiple of 32 weights, but .*down_proj has 40"):
        llama_in(narrow, Eager(), int4=True)
    path = copy / "model.safetensors"
    save_file(load_file(path) | {"model.norm.weight": torch.ones(64, dtype=torch.int8)}, path)
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight is I8"):
        llama_in(copy, Eager())


def test_a_folder_that_is_not_there_is_refused(tmp_path, monkeypatch):
    assert "missing is not a folder" in run(monkeypatch, chat, tmp_path / "missing")


def test_options_that_cannot_be_met_are_refused(tiny, monkeypatch, capsys):
    assert run(monkeypatch, chat, tiny, "--context", 129) == 2
    assert "the model has 128 positions" in capsys.readouterr().err
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(dragonc.DragonError, match="triton needs a GPU"):
        open_device("triton")
