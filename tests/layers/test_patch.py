"""Tiny random models of transformers, before and after `dragonc.patch`."""

import copy
import pickle
import sys

import pytest
import torch
import transformers

import dragonc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMMON = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3}
CONFIGS = {
    "gated_delta": lambda: transformers.Qwen3NextConfig(
        **COMMON,
        layer_types=["linear_attention", "full_attention"],
        mlp_only_layers=[0, 1],
        intermediate_size=16,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=8,
        linear_value_head_dim=4,
    ),
    "mamba": lambda: transformers.MambaConfig(**COMMON, state_size=4),
    "mamba2": lambda: transformers.Mamba2Config(
        **COMMON, state_size=4, num_heads=4, head_dim=8, n_groups=2, chunk_size=8, time_step_limit=(0.01, 0.5)
    ),
}
TOKENS = torch.randint(3, 50, (2, 11), generator=torch.Generator().manual_seed(0)).to(DEVICE)
each_model = pytest.mark.parametrize("layer", CONFIGS)


@pytest.fixture
def models(layer, monkeypatch):
    # The reference is transformers' own PyTorch, for which it would take fla's kernels if it found them.
    monkeypatch.setitem(sys.modules, "fla", None)
    torch.manual_seed(0)
    plain = transformers.AutoModelForCausalLM.from_config(CONFIGS[layer]()).to(DEVICE)
    patched = copy.deepcopy(plain)
    dragonc.patch(patched, quiet=True)
    return plain, patched


def ops_under(tensor):
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return {node.name() for node in seen if node.name().startswith("dragonc")}


def assert_close(actual, expected, tolerance=1e-4):
    assert (actual - expected).float().norm() <= tolerance * expected.float().norm() + 1e-7


@each_model
@pytest.mark.parametrize("use_cache", [False, True])
def test_logits_and_gradients_are_the_same(models, use_cache):
    mask = (torch.arange(11) >= torch.tensor([[0], [3]])).to(DEVICE)
    plain, patched = (model(TOKENS, attention_mask=mask, labels=TOKENS, use_cache=use_cache) for model in models)
    assert len(ops_under(patched.loss)) == 2 and not ops_under(plain.loss)
    assert_close(patched.logits, plain.logits)
    (plain.loss + patched.loss).backward()
    for expected, actual in zip(*(model.parameters() for model in models), strict=True):
        assert_close(actual.grad, expected.grad, 1e-3)


@each_model
def test_generated_tokens_are_the_same(models):
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    plain, patched = (model.eval().generate(TOKENS, **options) for model in models)
    assert torch.equal(patched.sequences, plain.sequences)
    assert_close(torch.stack(patched.logits), torch.stack(plain.logits))


@each_model
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_decodes_with_and_without_gradients(models, autocast):
    def logits(model):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            first = model.eval()(TOKENS[:, :9], use_cache=True)
            cache = {name: value for name, value in first.items() if name != "logits"}
            tracked = model(TOKENS[:, 9:10], use_cache=True, **cache).logits
            with torch.no_grad():
                return torch.cat([first.logits, tracked, model(TOKENS[:, 10:], use_cache=True, **cache).logits], 1)

    expected = models[0](TOKENS).logits
    assert_close(logits(models[1] if autocast else models[1].bfloat16()), expected, 5e-2)


@pytest.mark.parametrize("layer", ["gated_delta", "mamba2"])
@pytest.mark.parametrize(
    "packing", [{"seq_idx": torch.tensor([[0] * 4 + [1] * 7])}, {"cu_seq_lens_q": torch.tensor([0, 4, 11])}], ids=str
)
def test_packed_documents_stay_apart(models, packing):
    plain, patched = (next(m for m in model.modules() if hasattr(m, "A_log")) for model in models)
    x = torch.randn(1, 11, 16, device=DEVICE)
    expected = torch.cat([plain(part) for part in x.split([4, 7], 1)], 1)
    assert_close(patched(x, **{name: value.to(DEVICE) for name, value in packing.items()}), expected)


@pytest.mark.parametrize("layer", ["mamba2"])
def test_a_compiled_model_stays_patched(models):
    graphs = []
    compiled = torch.compile(models[1], backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert_close(compiled(TOKENS, use_cache=False).logits, models[0](TOKENS).logits)
    assert any("dragonc" in graph.code for graph in graphs)


@pytest.mark.parametrize("layer", ["mamba"])
def test_documents_that_would_run_together_are_refused(models):
    with pytest.raises(dragonc.DragonError, match="'seq_idx' is not supported"):
        models[1].backbone.layers[0].mixer(torch.randn(1, 3, 16, device=DEVICE), seq_idx=torch.tensor([[0, 0, 1]]))


@pytest.mark.parametrize("layer", ["mamba2"])
def test_it_says_what_it_replaced_and_survives_a_pickle(models, capsys):
    plain, patched = models
    assert dragonc.patch(patched) == {"backbone.layers.0.mixer": "mamba2", "backbone.layers.1.mixer": "mamba2"}
    assert capsys.readouterr().out == "dragonc: 2 x Mamba2Mixer now use dragonc.layers.mamba2 and short_conv\n"
    assert list(patched.state_dict()) == list(plain.state_dict())
    assert ops_under(pickle.loads(pickle.dumps(patched))(TOKENS).logits)


@pytest.mark.parametrize("layer", ["mamba"])
def test_a_refusal_leaves_the_model_as_it_was(models):
    plain, _ = models
    plain.backbone.layers[1].mixer.forward = print
    with pytest.raises(dragonc.DragonError, match=r"already replaced the `forward` of backbone\.layers\.1\.mixer"):
        dragonc.patch(plain)
    assert type(plain.backbone.layers[0].mixer).__module__.startswith("transformers")
    with pytest.raises(dragonc.DragonError, match="Linear has none of transformers' Qwen3NextGatedDeltaNet, Mamba"):
        dragonc.patch(torch.nn.Linear(1, 1))
