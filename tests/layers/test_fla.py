"""`dragonc.fla` beside fla itself. Without a GPU, only fla's recurrent kernels can run, on Triton's interpreter."""

import inspect
from functools import partial
from importlib import import_module

import pytest
import torch

import dragonc
from examples.benchmarks.peers import fla_op
from tests.support.formulas import assert_near_in_norm, widened
from tests.support.recurrent_layers import by_documents, draw, memory

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Each family's layer, and the layer's tensors in the order in which fla takes them.
FAMILIES = {
    "gated_delta_rule": ("gated_delta", "q k v gate beta"),
    "delta_rule": ("gated_delta", "q k v beta"),
    "kda": ("kda", "q k v gate beta"),
    "gla": ("gla", "q k v gate"),
    "simple_gla": ("simple_gla", "q k v gate"),
    "rwkv7": ("rwkv7", "q gate k v erase replace"),
}
each_function = pytest.mark.parametrize("name", dragonc.fla.__all__)
packed_or_not = pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])


def family_of(name):
    return name.removeprefix("chunk_").removeprefix("fused_recurrent_")


def theirs(name):
    fla_op(family_of(name))
    return getattr(import_module(f"fla.ops.{family_of(name)}"), name)


def arguments_of(name, packed, T=9, K=4, V=6):
    """Returns a call in fla's terms, and the layer's name for each of its tokens' tensors."""
    layer, roles = FAMILIES[family_of(name)]
    groups = 2 if family_of(name) in ("gated_delta_rule", "kda") else 4
    tokens, others = draw(layer, B=1 if packed else 2, T=T, G=groups, K=K, V=V, states=3 if packed else 2)
    names = [each for each in inspect.signature(getattr(dragonc.fla, name)).parameters if each not in ("gk", "gv")]
    names = ["q", "k", "v", "gk"] if name == "fused_recurrent_gla" else names
    roles = dict(zip(names, roles.split(), strict=False))
    given = {own: tokens[role] for own, role in roles.items()} | {"initial_state": others["start"]}
    given |= {"cu_seqlens": torch.tensor([0, 1, T - 3, T])} if packed else {}
    return {key: x.to(DEVICE) for key, x in given.items()} | {"output_final_state": True}, roles


def with_gradients(function, arguments):
    leaves = {
        n: x.detach().requires_grad_() for n, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()
    }
    results = function(**arguments | leaves)
    generator = torch.Generator().manual_seed(1)
    cotangents = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in results]
    gradients = torch.autograd.grad(results, list(leaves.values()), cotangents)
    return dict(zip(["o", "final_state", *leaves], [*results, *gradients], strict=True))


def assert_all_near(found, expected, tolerance):
    for what in expected:
        assert_near_in_norm(what, found[what], widened(expected[what]), tolerance)


@each_function
def test_arguments_and_defaults_are_those_of_fla(name):
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(getattr(dragonc.fla, name)) == parameters(theirs(name))


@each_function
@packed_or_not
def test_values_states_and_gradients_match_the_formula(name, packed):
    arguments, roles = arguments_of(name, packed)

    def formula(initial_state, output_final_state, cu_seqlens=None, **tokens):
        tokens = {roles[own]: x for own, x in tokens.items()}
        scale = 1.0 if name == "chunk_rwkv7" else 0.5
        if cu_seqlens is None:
            return memory(**tokens, start=initial_state, scale=scale)
        return by_documents(memory, cu_seqlens, tokens, initial_state, scale=scale)

    expected = with_gradients(formula, {key: widened(x) for key, x in arguments.items()})
    assert_all_near(with_gradients(getattr(dragonc.fla, name), arguments), expected, 1e-5)


RAW = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
OPTIONS = [
    *((family, {}) for family in FAMILIES),
    ("gated_delta_rule", RAW | {"A_log": (4,), "dt_bias": (4,), "allow_neg_eigval": True, "scale": 0.3}),
    ("gated_delta_rule", {"state_v_first": True}),
    ("delta_rule", {"use_qk_l2norm_in_kernel": True}),
    ("kda", RAW | {"A_log": (4,), "dt_bias": (-1,), "state_v_first": True}),
    ("kda", RAW | {"dt_bias": (-1,), "lower_bound": -5.0}),
    ("gla", {"state_v_first": True}),
    ("simple_gla", {"g": None, "g_gamma": (4,)}),
]
each_option = pytest.mark.parametrize(
    ("family", "options"), OPTIONS, ids=lambda x: x if type(x) is str else "+".join(x)
)


def with_options(arguments, options):
    """A tuple is the shape of a negative tensor, where -1 stands for all the entries of a token's gate."""
    arguments = dict(arguments)
    for name, value in options.items():
        if isinstance(value, tuple):
            value = -torch.linspace(
                0.1, 0.9, arguments["g"][0, 0].numel() if value == (-1,) else value[0], device=DEVICE
            )
        arguments[name] = value
    if options.get("state_v_first"):
        arguments["initial_state"] = arguments["initial_state"].mT.contiguous()
    if options.get("use_qk_l2norm_in_kernel"):
        arguments |= {name: 3 * arguments[name] for name in "qk"}
    return arguments


@each_option
@packed_or_not
def test_options_mean_what_they_do_in_the_recurrent_kernels_of_fla(family, options, packed, monkeypatch):
    # Timing the candidates would need a GPU.
    monkeypatch.setattr("triton.runtime.autotuner.Autotuner._bench", lambda *arguments, **keywords: [1.0] * 3)
    name = f"fused_recurrent_{family}"
    arguments = with_options(arguments_of(name, packed, T=6)[0], options)
    expected = dict(zip(("o", "final_state"), theirs(name)(**arguments), strict=True))
    assert_all_near(dict(zip(expected, getattr(dragonc.fla, name)(**arguments), strict=True)), expected, 1e-5)
    # The chunked functions take the same options, some of them as further keywords.
    chunked = {"g" if key == "gk" else key: x for key, x in arguments.items()} | {"scale": options.get("scale")}
    assert_all_near(
        dict(zip(expected, getattr(dragonc.fla, f"chunk_{family}")(**chunked), strict=True)), expected, 1e-5
    )


@pytest.mark.gpu
@each_option
@packed_or_not
def test_bf16_matches_the_chunked_kernels_of_fla(family, options, packed):
    name = f"chunk_{family}"
    arguments, roles = arguments_of(name, packed, T=300, K=64, V=128)
    arguments |= {own: arguments[own].bfloat16() for own, role in roles.items() if role != "gate"}
    arguments = with_options(arguments, options)
    fixed = {"g_gamma": arguments.pop("g_gamma")} if "g_gamma" in arguments else {}  # fla gives it no gradient.
    found, expected = (
        with_gradients(partial(f, **fixed), arguments) for f in (getattr(dragonc.fla, name), theirs(name))
    )
    assert_all_near(found, expected, 2e-2)


def test_types_follow_fla_and_the_state_is_optional():
    arguments, _ = arguments_of("chunk_gla", False)
    q, k, v, g = (arguments[name].bfloat16() for name in "qkvg")
    o, state = dragonc.fla.chunk_gla(q, k, v, g)
    assert (o.dtype, state) == (torch.bfloat16, None)
    mixed, state = dragonc.fla.chunk_gla(q.float(), k, v, g.float(), output_final_state=True)
    assert (mixed.dtype, state.dtype) == (torch.bfloat16, torch.float32)
    assert_near_in_norm("o", mixed, widened(o), 2e-2)


def test_a_first_call_compiles_into_one_graph():
    arguments, _ = arguments_of("chunk_delta_rule", True)
    arguments["initial_state"] = arguments["initial_state"].half()  # No other test has built the op for that.
    found = with_gradients(torch.compile(dragonc.fla.chunk_delta_rule, fullgraph=True, backend="aot_eager"), arguments)
    assert_all_near(found, with_gradients(dragonc.fla.chunk_delta_rule, arguments), 1e-6)


@pytest.mark.parametrize(
    ("name", "extra", "message"),
    [
        ("chunk_gated_delta_rule", {"cp_context": object()}, "'cp_context' is not supported; pass DTensors"),
        ("chunk_gated_delta_rule", {"head_first": True}, "'head_first' is not supported"),
        ("chunk_gated_delta_rule", {"use_gate_in_kernel": True}, "'A_log' is missing"),
        ("chunk_gated_delta_rule", {"allow_neg_eigval": True}, "'allow_neg_eigval' needs"),
        ("chunk_kda", {"return_intermediate_states": True}, "'return_intermediate_states' is not supported"),
        ("chunk_kda", {"novel": 0}, "'novel' is not supported"),
        ("chunk_gla", {"cu_seqlens": torch.tensor([0, 9])}, "'q' has a batch of 2"),
        ("chunk_gla", {"initial_state": torch.zeros(2, 4, 6, 4, device=DEVICE)}, "'initial_state' has shape"),
        ("chunk_simple_gla", {"g_gamma": torch.zeros(4)}, "'g_gamma' is not supported together"),
        ("fused_recurrent_gla", {"reverse": True}, "'reverse' is not supported"),
        ("fused_recurrent_gla", {"gv": torch.zeros(1)}, "'gv' is not supported"),
    ],
)
def test_an_argument_is_refused_by_name(name, extra, message):
    with pytest.raises(dragonc.DragonError, match=f"{name}: argument {message}"):
        getattr(dragonc.fla, name)(**arguments_of(name, False)[0] | extra)
