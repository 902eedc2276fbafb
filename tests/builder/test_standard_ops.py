"""Every standard op, written again with the builder."""

from contextlib import contextmanager
from functools import cache

import pytest

from dragonc import Builder
from dragonc.frontend import parse_definitions, standard_definitions
from dragonc.ir.printer import format_program

db = Builder()
B, H, T, E, N, D, M, K, X, OUT, IN, group = db.names("B H T E N D M K X O I group")
b, h, t, s, e, n, d, m, k, o, i, one = db.names("b h t s e n d m k o i one")


@contextmanager
def op(name, results, **parameters):
    """Yields the parameters, then the results. A parameter is a type, or a type and a default."""
    with db.op(name):
        given = [db.parameter(key, *(p if isinstance(p, tuple) else [p])) for key, p in parameters.items()]
        yield *given, *(db.result(key, declared) for key, declared in results.items())


SCALES = {"x_scale": db.f32, "w_scale": db.f32}
CODING = {"qmax": (db.const, 127), "positive_only": (db.const, False)}


def quantisation():
    @db.fn
    def to_code(x, scale, qmax, positive_only):
        return db.i8(db.clamp(db.round_away(x / scale), db.where(positive_only, 0, -qmax), qmax))

    values = db.float[B, H, T, E]
    with op("absmean_scale", {"scale": db.f32}, x=values, qmax=(db.const, 127)) as (x, qmax, scale):
        scale[...] = db.maximum(2.0 * db.mean[b, h, t, e](abs(x[b, h, t, e])) / qmax, 1e-8)
    with op("quantize", {"codes": db.i8[B, H, T, E]}, x=values, scale=db.f32, **CODING) as (x, *coding, codes):
        codes[b, h, t, e] = to_code(x[b, h, t, e], *coding)
    packed = {"codes": db.i8[B, H, T, db.packed(E)]}
    with op("quantize_pack", packed, x=values, scale=db.f32, **CODING) as (*arguments, codes):
        codes[...] = db.call("quantize", *arguments)


def lowrank():
    floats = {"x": db.float[B, H | 1, T, E], "w": db.float[H, E, N]}
    x_i8, w_i8, w_packed = db.i8[B, H | 1, T, E], db.i8[H, E, N], db.i8[H, db.packed(E), N]
    working, wide = {"y": db.float[B, H, T, N]}, {"y": db.f32[B, H, T, N]}
    with op("relu_lowrank", working, **floats, threshold=(db.f32, 0.0), mask=(db.float[N], 1.0)) as names:
        x, w, threshold, mask, y = names
        y[b, h, t, n] = db.relu(db.sum[e](x[b, h, t, e] * w[h, e, n]) - threshold) * mask[n]
    with op("int8_lowrank", wide, x=x_i8, w=w_i8, **SCALES) as (x, w, x_scale, w_scale, y):
        y[b, h, t, n] = db.sum[e](x[b, h, t, e] * w[h, e, n]) * (x_scale * w_scale)
    with op("packed_lowrank", wide, x=db.i8[B, H | 1, T, db.packed(E)], w=w_packed, **SCALES) as (*arguments, y):
        y[...] = db.call("int8_lowrank", *arguments)
    with op("packed_lowrank_from_float", working, x=floats["x"], w=w_packed, **SCALES, **CODING) as names:
        x, w, x_scale, w_scale, qmax, positive_only, y = names
        codes = db.name("codes")
        codes[...] = db.call("quantize", x, x_scale, qmax, positive_only)
        y[...] = db.call("int8_lowrank", codes, w, x_scale, w_scale)
    options = {"rectify": (db.const, False), "threshold": (db.f32, 0.0)}
    with op("lowrank_training", working, **floats, x_codes=x_i8, w_codes=w_i8, **SCALES, **options) as names:
        x, w, x_codes, w_codes, x_scale, w_scale, rectify, threshold, y = names
        exact, xq, wq, z = db.names("exact xq wq z")
        exact[...] = db.call("int8_lowrank", x_codes, w_codes, x_scale, w_scale)
        xq[b, h, t, e] = db.ste(x_codes[b, h, t, e] * x_scale, x[b, h, t, e])
        wq[h, e, n] = db.ste(w_codes[h, e, n] * w_scale, w[h, e, n])
        z[b, h, t, n] = db.ste(exact[b, h, t, n], db.sum[e](xq[b, h, t, e] * wq[h, e, n]))
        y[b, h, t, n] = db.where(rectify, db.relu(z[b, h, t, n] - threshold), z[b, h, t, n])


def decoder_tail():
    floats = {"x": db.float[B, H, T, N], "w": db.float[H, N, E]}
    x_i8, w_i8 = db.i8[B, H, T, N], db.i8[H, N, E]
    working, wide = {"y": db.float[B, 1, T, E]}, {"y": db.f32[B, 1, T, E]}
    with op("decoder_tail", working, **floats) as (x, w, y):
        y[b, one, t, e] = db.sum[h, n](x[b, h, t, n] * w[h, n, e])
    with op("int8_decoder_tail", wide, x=x_i8, w=w_i8, **SCALES) as (x, w, x_scale, w_scale, y):
        y[b, one, t, e] = db.sum[h, n](x[b, h, t, n] * w[h, n, e]) * (x_scale * w_scale)
    packed = {"x": db.i8[B, H, T, db.packed(N)], "w": db.i8[H, db.packed(N), E]}
    with op("packed_decoder_tail", wide, **packed, **SCALES) as (*arguments, y):
        y[...] = db.call("int8_decoder_tail", *arguments)
    with op("decoder_tail_training", working, **floats, x_codes=x_i8, w_codes=w_i8, **SCALES) as names:
        x, w, x_codes, w_codes, x_scale, w_scale, y = names
        exact, xq, wq, proxy = db.names("exact xq wq proxy")
        exact[...] = db.call("int8_decoder_tail", x_codes, w_codes, x_scale, w_scale)
        xq[b, h, t, n] = db.ste(x_codes[b, h, t, n] * x_scale, x[b, h, t, n])
        wq[h, n, e] = db.ste(w_codes[h, n, e] * w_scale, w[h, n, e])
        proxy[...] = db.call("decoder_tail", xq, wq)
        y[b, one, t, e] = db.ste(exact[b, one, t, e], proxy[b, one, t, e])


def attention():
    inputs = {"q": db.float[B, H, T, N], "v": db.float[B, H | 1, T, D]}
    result, memory = {"context": db.float[B, H, T, D]}, db.f32[B, H, N, D]
    with op(
        "recurrent_attention", {**result, "state": memory}, **inputs, rho=(memory, 0), decay=(db.f32[H], 1)
    ) as names:
        q, v, rho, decay, context, state = names
        state[b, h, n, d] = rho[b, h, n, d]
        with db.scan(t < T):
            context[b, h, t, d] = db.sum[n](q[b, h, t, n] * state[b, h, n, d])
            state[b, h, n, d] = (state[b, h, n, d] + q[b, h, t, n] * v[b, h, t, d]) * decay[h]
    with op("row_l1_attention", result, **inputs, slopes=db.f32[H]) as (q, v, slopes, context):
        raw, norm = db.names("raw norm")
        raw[b, h, t, s] = db.sum[n](q[b, h, t, n] * q[b, h, s, n]) / db.maximum(db.sqrt(N), 1.0) + slopes[h] * (s - t)
        norm[b, h, t] = db.sum[s](abs(raw[b, h, t, s])) + 1e-6
        context[b, h, t, d] = db.sum[s](raw[b, h, t, s] / norm[b, h, t] * v[b, h, s, d])


def experts():
    tokens = {"x": db.float[M, IN], "selected": db.i32[M, K]}
    per_group, result, groups = db.float[X, OUT, IN // group], db.float[M, K, OUT], {"group": (db.const, 64)}

    def weights(prefix, codes):
        return {f"{prefix}codes": codes, f"{prefix}scales": per_group, f"{prefix}biases": per_group}

    with op("selected_affine", {"y": result}, **tokens, **weights("", db.u8[X, OUT, IN]), **groups) as names:
        x, selected, codes, scales, biases, _, y = names
        w = db.name("w")
        w[e, o, i] = codes[e, o, i] * scales[e, o, i // group] + biases[e, o, i // group]
        y[m, k, o] = db.sum[i](x[m, i] * w[selected[m, k], o, i])
    for element in ("u4", "u8"):
        codes = getattr(db, element)[X, OUT, db.packed(IN)]
        pair = weights("gate_", codes) | weights("up_", codes)
        with op(f"selected_pair_{element}", {"gate": result, "up": result}, **tokens, **pair, **groups) as names:
            x, selected, *both, _, gate, up = names
            gate[...] = db.call("selected_affine", x, selected, *both[:3], group)
            up[...] = db.call("selected_affine", x, selected, *both[3:], group)


for section in (quantisation, lowrank, decoder_tail, attention, experts):
    section()


@cache
def reparsed(text):
    return parse_definitions(text)


@pytest.mark.parametrize("name", standard_definitions())
def test_the_built_op_and_its_text_give_the_standard_ir(name):
    built, standard = db.build(name), standard_definitions()[name]
    for definition in (built._runtime.source.definition, reparsed(str(built))[name]):
        assert definition.signature == standard.signature
        assert format_program(definition.program) == format_program(standard.program)
