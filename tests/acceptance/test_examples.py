"""The programs in examples/, none of which the compiler knows."""

import numpy as np
import torch
from torch.nn import functional

from tests.support.formulas import EXAMPLES, Case, Draw, check, check_in_half_precision, each

draw = Draw(3)


def attention(q, k, v, window=None):
    visible = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril()
    return functional.scaled_dot_product_attention(q, k, v, visible.triu(1 - window) if window else visible)


def layer_norm(x, gain=None, bias=None):
    return functional.layer_norm(x, x.shape[1:], gain, bias)


def gru(x, w, u, bias, start):
    weights = [w.mT.flatten(0, 1), u.mT.flatten(0, 1), bias.flatten(), torch.zeros_like(bias).flatten()]
    cell = torch.nn.GRU(x.shape[2], u.shape[2], batch_first=True, dtype=x.dtype)
    y, state = torch.func.functional_call(cell, dict(zip(cell.state_dict(), weights, strict=True)), (x, start[None]))
    return y, state[0]


def selective_scan(x, step, log_rate, write, read, skip):
    dt = functional.softplus(step)[..., None]
    state, reads = 0.0, []
    for t in range(x.shape[1]):
        state = torch.exp(-dt[:, t] * log_rate.exp()) * state + dt[:, t] * x[:, t, :, None] * write[:, t, None]
        reads.append((state * read[:, t, None]).sum(-1))
    return torch.stack(reads, 1) + skip * x


def read_after_each_write(q, state, write):
    reads = []
    for t in range(q.shape[2]):
        state = write(state, np.s_[:, :, t, None])
        reads.append(q[:, :, t, None] @ state)
    return torch.cat(reads, 2), state


def delta_rule(q, k, v, beta, start):
    return read_after_each_write(q, start, lambda s, at: s + beta[at][..., None] * k[at].mT @ (v[at] - k[at] @ s))


def gated_linear_attention(q, k, v, gate, start):
    return read_after_each_write(q, start, lambda s, at: gate[at][..., None].exp() * s + k[at].mT @ v[at])


def gated_delta_rule(start, **tokens):
    q, k, v, gate, beta = (tokens[name].transpose(1, 2) for name in ("q", "k", "v", "gate", "beta"))

    def write(state, at):
        state = gate[at][..., None].exp() * state
        return state + beta[at][..., None] * k[at].mT @ (v[at] - k[at] @ state)

    y, state = read_after_each_write(q, start, write)
    return y.transpose(1, 2), state


def causal_conv(x, w, bias):
    padded = functional.pad(x.mT, (len(w) - 1, 0))
    return functional.silu(torch.conv1d(padded, w.flip(0).T[:, None], bias, groups=x.shape[2])).mT


def document_attention(q, k, v, doc):
    return functional.scaled_dot_product_attention(q, k, v, (doc[:, None, :, None] == doc[:, None, None]).tril())


def packed_delta_layer(x, offsets, w_gate, w_beta, w_out, **weights):
    def one_document(x):
        def heads(name):
            w, taps = weights[f"w_{name}"], weights[f"taps_{name}"]
            return causal_conv(x @ w.flatten(1), taps.flatten(1), None).unflatten(2, w.shape[1:])

        q, k = (head * (head.square().sum(3, keepdim=True) + 1e-6).rsqrt() for head in map(heads, "qk"))
        gates = {"gate": functional.logsigmoid(x @ w_gate), "beta": (x @ w_beta).sigmoid()}
        start = x.new_zeros(1, len(w_out), k.shape[3], w_out.shape[1])
        return gated_delta_rule(start, q=q, k=k, v=heads("v"), **gates)[0].flatten(2) @ w_out.flatten(0, 1)

    return torch.cat([one_document(part) for part in x[None].split(offsets.diff().tolist(), 1)], 1)[0]


def mixture_of_experts(x, router, gate, up, down):
    logits, chosen = (x @ router).topk(2)
    g, u = (torch.einsum("te,tceh->tch", x, weights[chosen]) for weights in (gate, up))
    return torch.einsum("tc,tch,tche->te", logits.softmax(1), functional.silu(g) * u, down[chosen])


def example(file, formula, op=None, label="", **arguments):
    wrt = tuple(
        name for name, value in arguments.items() if isinstance(value, np.ndarray) and value.dtype == np.float32
    )
    return Case(op or file, arguments, formula, wrt, (EXAMPLES / f"{file}.dragon").read_text(), label=label)


def queries_keys_values(t):
    return {"q": draw.normal(1, 2, t, 12), "k": draw.normal(1, 2, t, 12, scale=0.2), "v": draw.normal(1, 2, t, 20)}


CASES = [
    example("softmax_attention", attention, "causal_attention", **queries_keys_values(150)),
    example("softmax_attention", attention, "windowed_attention", **queries_keys_values(150), window=37),
    example("layer_norm", layer_norm, x=draw.normal(9, 70) + 3, gain=draw.normal(70), bias=draw.normal(70)),
    example("layer_norm", layer_norm, label="bare", x=draw.normal(3, 1100)),
    example(
        "gru",
        gru,
        x=draw.normal(3, 7, 6),
        w=draw.normal(3, 6, 10, scale=0.4),
        u=draw.normal(3, 10, 10, scale=0.3),
        bias=draw.normal(3, 10),
        start=draw.normal(3, 10),
    ),
    example(
        "selective_scan",
        selective_scan,
        x=draw.normal(2, 19, 6),
        step=draw.normal(2, 19, 6),
        log_rate=draw.normal(6, 5) - 1,
        write=draw.normal(2, 19, 5),
        read=draw.normal(2, 19, 5),
        skip=draw.normal(6),
    ),
    example(
        "delta_rule",
        delta_rule,
        **queries_keys_values(21),
        beta=draw.uniform(1, 2, 21),
        start=draw.normal(1, 2, 12, 20),
    ),
    example(
        "gated_linear_attention",
        gated_linear_attention,
        **queries_keys_values(90),
        gate=-draw.uniform(1, 2, 90, high=0.2),
        start=draw.normal(1, 2, 12, 20),
    ),
    example("causal_conv", causal_conv, x=draw.normal(2, 37, 10), w=draw.normal(4, 10), bias=draw.normal(10)),
    example(
        "gated_delta_rule",
        gated_delta_rule,
        **{name: x.swapaxes(1, 2).copy() for name, x in queries_keys_values(21).items()},
        gate=-draw.uniform(1, 21, 2, high=0.2),
        beta=draw.uniform(1, 21, 2),
        start=draw.normal(1, 2, 12, 20),
    ),
    example("document_attention", document_attention, **queries_keys_values(40), doc=np.int32([[4] * 7 + [1] * 33])),
    example(
        "packed_delta_layer",
        packed_delta_layer,
        x=draw.normal(12, 6),
        offsets=np.int32([0, 2, 7, 12]),
        **{f"w_{name}": draw.normal(6, 2, 4, scale=0.5) for name in "qkv"},
        **{f"taps_{name}": draw.normal(3, 2, 4) for name in "qkv"},
        w_gate=draw.normal(6, 2),
        w_beta=draw.normal(6, 2),
        w_out=draw.normal(2, 4, 6),
    ),
    example(
        "mixture_of_experts",
        mixture_of_experts,
        x=draw.normal(3, 6),
        router=draw.normal(6, 7, scale=0.5),
        **{name: draw.normal(7, 6, 5, scale=0.5) for name in ("gate", "up")},
        down=draw.normal(7, 5, 6),
    ),
]


def test_every_example_has_a_case():
    assert {case.source for case in CASES} == {path.read_text() for path in EXAMPLES.glob("*.dragon")}


@each(CASES)
def test_matches_its_formula(case, target):
    check(case, target)


@each(CASES)
def test_half_precision_on_triton(case):
    check_in_half_precision(case)
