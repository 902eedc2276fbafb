"""Arguments and float64 formulas for every standard op."""

from functools import partial

import numpy as np
import torch

from tests.support.formulas import Case, Draw

draw = Draw(7)


def to_words(codes, axis, bits=8):
    """Packs without dragonc's helper, so that the two cannot share a fault."""
    values = np.moveaxis(codes, axis, 0).astype(np.int64) % 2**bits
    lanes = 32 // bits
    words = np.zeros((-(-len(values) // lanes), *values.shape[1:]), np.uint32)
    for position, row in enumerate(values):
        words[position // lanes] |= row.astype(np.uint32) << np.uint32(position % lanes * bits)
    return np.ascontiguousarray(np.moveaxis(words.view(np.int32), 0, axis))


def codes_of(x, scale, qmax=127, positive_only=False):
    steps = x.astype(np.float64) / scale
    return (np.sign(steps) * np.floor(np.abs(steps) + 0.5)).clip(0 if positive_only else -qmax, qmax).astype(np.int8)


def scale_of(x):
    return float(np.float32(2 * np.abs(x, dtype=np.float64).mean() / 127))


def known(*values):
    return lambda **_: tuple(torch.from_numpy(np.asarray(value, np.result_type(value, np.int64))) for value in values)


def straight_through(x, codes, scale):
    """The quantised value, with the gradient of `x`."""
    return codes.double() * scale + (x - x.detach())


def quantisation():
    x = draw.normal(2, 3, 5, 18)
    yield Case("absmean_scale", {"x": x}, lambda x: 2 * x.abs().mean() / 127, ("x",))
    halves = np.float32([[[[0.5, 1.5, 2.5, -0.5, -2.5, 0.49999997, 300, -300, 7.5]]]])
    for label, arguments in {
        "random": {"x": x, "scale": scale_of(x)},
        "ties": {"x": halves, "scale": 1.0},
        "narrow": {"x": halves, "scale": 1.0, "qmax": 7, "positive_only": True},
    }.items():
        yield Case("quantize", arguments, known(codes_of(**arguments)), label=label)
        yield Case("quantize_pack", arguments, known(to_words(codes_of(**arguments), 3)), label=label)


def quantised_operands(x_shape, w_shape):
    x, w = draw.normal(*x_shape), draw.normal(*w_shape)
    scales = {"x_scale": scale_of(x), "w_scale": scale_of(w)}
    x_codes, w_codes = codes_of(x, scales["x_scale"]), codes_of(w, scales["w_scale"])
    product = np.matmul(x_codes, w_codes, dtype=np.int64) * (scales["x_scale"] * scales["w_scale"])
    return x, w, x_codes, w_codes, scales, product


def lowrank_training(x, w, x_codes, w_codes, x_scale, w_scale, rectify=False, threshold=0.0):
    z = straight_through(x, x_codes, x_scale) @ straight_through(w, w_codes, w_scale)
    return (z - threshold).relu() if rectify else z


def integer_projections():
    for heads, e, n in ((1, 16, 8), (4, 16, 8), (1, 18, 9), (1, 150, 140)):
        x, w, x_codes, w_codes, scales, product = quantised_operands((2, heads, 5, e), (4, e, n))
        label = f"H{heads}-E{e}-N{n}"
        for rectify in (False, True):
            arguments = dict(x=x, w=w, x_codes=x_codes, w_codes=w_codes, **scales, rectify=rectify, threshold=0.05)
            yield Case("lowrank_training", arguments, lowrank_training, ("x", "w"), label=f"{label}-rectify{rectify}")
        for form, given in (("number", scales), ("array", scales | {"x_scale": np.float32([scales["x_scale"]])})):
            case, w_words = partial(Case, formula=known(product), label=f"{label}-{form}"), to_words(w_codes, 1)
            yield case("int8_lowrank", {"x": x_codes, "w": w_codes, **given})
            yield case("packed_lowrank", {"x": to_words(x_codes, 3), "w": w_words, **given})
            yield case("packed_lowrank_from_float", {"x": x, "w": w_words, **given})


def relu_lowrank(x, w, threshold, mask=1.0):
    return mask * (x @ w - threshold).relu()


def float_projections():
    for b, heads, t, e, n in ((2, 1, 7, 32, 16), (2, 4, 5, 24, 12), (1, 1, 401, 8, 6), (1, 4, 401, 12, 9)):
        arguments = {"x": draw.normal(b, heads, t, e), "w": draw.normal(4, e, n), "threshold": 0.1}
        case = partial(Case, "relu_lowrank", formula=relu_lowrank, tolerance=1e-4)
        yield case(arguments, wrt=("x", "w"), label=f"H{heads}-T{t}")
        yield case(arguments | {"mask": draw.uniform(n)}, wrt=("x", "w", "mask"), label=f"H{heads}-T{t}-mask")


def decoder_tail(x, w):
    return torch.einsum("bhtn,hne->bte", x, w)[:, None]


def decoder_tail_training(**arguments):
    return lowrank_training(**arguments).sum(1, keepdim=True)


def decoder_tails():
    for n in (8, 10, 300):
        x, w, x_codes, w_codes, scales, product = quantised_operands((2, 4, 5, n), (4, n, 16))
        case, summed = partial(Case, label=f"N{n}"), known(product.sum(1, keepdims=True))
        yield case("decoder_tail", {"x": x, "w": w}, decoder_tail, ("x", "w"))
        arguments = dict(x=x, w=w, x_codes=x_codes, w_codes=w_codes, **scales)
        yield case("decoder_tail_training", arguments, decoder_tail_training, ("x", "w"))
        scales = scales | {"x_scale": np.float32([scales["x_scale"]])}
        yield case("int8_decoder_tail", {"x": x_codes, "w": w_codes, **scales}, summed)
        yield case("packed_decoder_tail", {"x": to_words(x_codes, 3), "w": to_words(w_codes, 1), **scales}, summed)


def recurrent_attention(q, v, rho=None, decay=None):
    memory = torch.zeros(*q.shape[:2], q.shape[-1], v.shape[-1], dtype=q.dtype) if rho is None else rho
    kept = 1.0 if decay is None else decay.view(-1, 1, 1)
    reads = []
    for query, value in zip(q.split(1, 2), v.split(1, 2), strict=True):
        reads.append(query @ memory)
        memory = kept * (memory + query.mT @ value)
    return torch.cat(reads, 2), memory


def row_l1_attention(q, v, slopes):
    position = torch.arange(q.shape[2])
    scores = q @ q.mT * max(q.shape[-1], 1) ** -0.5 + slopes.view(-1, 1, 1) * (position[None] - position[:, None])
    return scores @ v / (scores.norm(1, -1, keepdim=True) + 1e-6)


def attention():
    for b, v_heads, t, n, d, decay in (
        (2, 1, 6, 16, 24, [0.95, 0.9, 0.85, 0.8]),
        (1, 2, 5, 8, 10, [1.0, 1.0]),
        (1, 1, 3, 4, 6, [0.95, 0.9]),
        (1, 1, 1, 12, 10, [0.95, 0.9]),
        (1, 1, 131, 20, 12, [0.99, 0.0, -0.7, 1.01]),
    ):
        bare = {"q": draw.normal(b, len(decay), t, n), "v": draw.normal(b, v_heads, t, d)}
        full = bare | {"rho": draw.normal(b, len(decay), n, d), "decay": np.float32(decay)}
        yield Case("recurrent_attention", bare, recurrent_attention, tuple(bare), label=f"T{t}")
        yield Case("recurrent_attention", full, recurrent_attention, tuple(full), label=f"T{t}-state")

    for b, h, v_heads, t, n, d in (
        (2, 4, 1, 11, 8, 16),
        (1, 1, 1, 3, 4, 6),
        (1, 4, 4, 65, 16, 64),
        (1, 2, 1, 401, 16, 64),
    ):
        # Coarse values keep every score away from zero, where the slope of abs jumps.
        q = draw.rng.integers(0, 5, (b, h, t, n)).astype(np.float32) / 4
        slopes = draw.rng.integers(0, 5, h).astype(np.float32) / 64 + 2**-15
        arguments = {"q": q, "v": draw.normal(b, v_heads, t, d), "slopes": slopes}
        yield Case("row_l1_attention", arguments, row_l1_attention, tuple(arguments), tolerance=5e-4, label=f"T{t}")


def selected_affine(x, selected, codes, scales, biases, group):
    weights = (codes.unflatten(2, (-1, group)) * scales[..., None] + biases[..., None]).flatten(2)
    return (weights[selected] * x[:, None, None]).sum(-1) * (selected[..., None] >= 0)


def selected_pair(codes, x, selected, group, **banks):
    return tuple(
        selected_affine(x, selected, torch.from_numpy(values), banks[f"{bank}_scales"], banks[f"{bank}_biases"], group)
        for bank, values in codes.items()
    )


def experts():
    picks = {"x": draw.normal(3, 96), "selected": np.int32([[4, 0], [0, 0], [-1, 2]]), "group": 32}
    bank = {"scales": draw.normal(5, 19, 3), "biases": draw.normal(5, 19, 3)}
    arguments = picks | bank | {"codes": draw.rng.integers(0, 256, (5, 19, 96), np.uint8)}
    yield Case("selected_affine", arguments, selected_affine, ("x", "scales", "biases"))

    for bits in (4, 8):
        op, arguments = f"selected_pair_u{bits}", dict(picks)
        codes = {name: draw.rng.integers(0, 2**bits, (5, 19, 96)) for name in ("gate", "up")}
        for name, values in codes.items():
            arguments[f"{name}_codes"] = to_words(values, 2, bits)
            arguments[f"{name}_scales"], arguments[f"{name}_biases"] = draw.normal(5, 19, 3), draw.normal(5, 19, 3)
        yield Case(op, arguments, partial(selected_pair, codes), ("x", "gate_scales", "up_biases"), label="random")

        # Each row of weights is one constant, so each result is 64 times that constant, exactly.
        rows = {"gate": np.array([[1, 2], [2, 3], [3, 4]]), "up": np.array([[2, 3], [4, 5], [6, 7]])}
        arguments = {"x": np.ones((1, 64), np.float32), "selected": np.int32([[2, 0]])}
        for name, values in rows.items():
            arguments[f"{name}_codes"] = to_words(np.tile(values[..., None], 64), 2, bits).view(np.uint32)
            arguments[f"{name}_scales"] = np.ones((3, 2, 1), np.float32)
            arguments[f"{name}_biases"] = np.zeros((3, 2, 1), np.float32)
        results = known(*(64.0 * values[None, [2, 0]] for values in rows.values()))
        yield Case(op, arguments, results, tolerance=0, label="constant")


FAMILIES = (quantisation, integer_projections, float_projections, decoder_tails, attention, experts)
STANDARD_CASES = [case for family in FAMILIES for case in family()]
