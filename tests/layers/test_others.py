"""The layers without a recurrent state."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import dragonc
from dragonc.frontend.library import library_file, library_ops
from tests.support.formulas import Case, Draw, assert_matches, check, each

draw = Draw(5)


def attention(q, k, v, doc=None, window=0):
    seen = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril()
    seen = seen.triu(1 - window) if window else seen
    if doc is not None:
        seen = seen & (doc[:, None, :, None] == doc[:, None, None])
    return functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)


def short_conv(x, taps, bias=None, activate=True):
    y = torch.conv1d(functional.pad(x.mT, (taps.shape[1] - 1, 0)), taps[:, None], bias, groups=len(taps)).mT
    return functional.silu(y) if activate else y


def short_conv_packed(x, taps, offsets, bias):
    before, *documents, after = x.tensor_split(offsets.tolist())
    return torch.cat([0 * before, *(short_conv(part[None], taps, bias)[0] for part in documents), 0 * after])


def rms_norm(x, gain):
    return functional.rms_norm(x, x.shape[1:], gain, 1e-6)


def rope(x, position, base):
    half = x.shape[3] // 2
    turn = torch.exp(1j * position[:, None, :, None] * base ** (-torch.arange(half).double() / half))
    turned = torch.complex(*x.chunk(2, 3)) * turn
    return torch.cat([turned.real, turned.imag], 3)


def route(x, router):
    logits, chosen = (x @ router).topk(2)
    return chosen, logits.softmax(1)


def experts(x, chosen, weight, gate, up, down):
    g, u = (torch.einsum("te,tceh->tch", x, weights[chosen]) for weights in (gate, up))
    return torch.einsum("tc,tch,tche->te", weight * (chosen >= 0), functional.silu(g) * u, down[chosen])


def linear_cross_entropy(x, w, labels, bias):
    return functional.cross_entropy(functional.linear(x, w, bias), labels, reduction="none")


def layer(formula, name=None, label="", differentiable=True, **arguments):
    name = name or formula.__name__
    wrt = tuple(key for key, x in arguments.items() if differentiable and getattr(x, "dtype", None) == np.float32)
    return Case(name, arguments, formula, wrt, library_file(library_ops()[name]).read_text(), label=label)


HEADS = {"q": draw.normal(2, 4, 20, 8), "k": draw.normal(2, 2, 20, 8), "v": draw.normal(2, 2, 20, 6)}
TAPS = {"taps": draw.normal(5, 4), "bias": draw.normal(5)}
CASES = [
    layer(attention, **HEADS, doc=np.int32([[0] * 7 + [1] * 13, [2] * 20]), window=9),
    layer(short_conv, x=draw.normal(2, 9, 5), **TAPS),
    layer(short_conv, label="plain", differentiable=False, x=draw.normal(2, 2, 5), taps=TAPS["taps"], activate=False),
    layer(short_conv_packed, x=draw.normal(14, 5), offsets=np.int32([1, 3, 4, 12]), **TAPS),
    layer(rms_norm, x=draw.normal(3, 20), gain=draw.normal(20)),
    layer(
        lambda x, gate, gain: rms_norm(x, gain) * functional.silu(gate),
        "gated_rms_norm",
        x=draw.normal(3, 20),
        gate=draw.normal(3, 20),
        gain=draw.normal(20),
    ),
    layer(rope, x=draw.normal(2, 3, 5, 8), position=np.int32([[0, 1, 2, 0, 90]]), base=500.0),
    layer(route, differentiable=False, x=draw.normal(5, 6), router=draw.normal(6, 7)),
    layer(
        experts,
        x=draw.normal(3, 6),
        chosen=np.int32([[1, 0], [-1, 3], [3, 3]]),
        weight=draw.uniform(3, 2),
        **{name: draw.normal(4, 6, 5, scale=0.5) for name in ("gate", "up")},
        down=draw.normal(4, 5, 6),
    ),
    layer(
        linear_cross_entropy,
        x=draw.normal(4, 6),
        w=draw.normal(11, 6),
        labels=np.int64([10, -100, 0, 3]),
        bias=draw.normal(11),
    ),
]


@each(CASES)
def test_matches_its_formula(case, target):
    check(case, target)


def test_attention_without_documents_or_a_window_is_causal():
    check(layer(attention, **HEADS), "interp")


def test_steps_of_the_convolution_continue_the_sequence(target):
    x, taps, bias = (torch.from_numpy(array) for array in (draw.normal(2, 6, 5), *TAPS.values()))
    pool, slot = torch.zeros(3, 5, 4), torch.tensor([2, 0], dtype=torch.int32)
    step = dragonc.layers.short_conv_step.compile(target)
    found = torch.stack([step(token, taps, slot, pool, bias) for token in x.unbind(1)], 1)
    assert_matches("y", found, short_conv(x, taps, bias).double(), 1e-5)
    assert not pool[1].any()


def test_an_unknown_layer_is_named_with_the_known_ones():
    with pytest.raises(dragonc.DragonError, match=r"no layer 'gdn'; it has .*gated_delta"):
        _ = dragonc.layers.gdn
    assert not hasattr(dragonc.layers, "gdn")
