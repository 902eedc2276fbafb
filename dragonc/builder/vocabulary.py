"""The language's built-in names, spelled out so that editors and type checkers see them."""

import math

from dragonc.builder.types import ElementType, Packed, TensorType
from dragonc.builder.values import Function, Reduction


class Vocabulary:
    inf, pi = math.inf, math.pi

    const = TensorType("const")
    packed = Packed
    float, f32, f16, bf16 = map(ElementType, ("float", "f32", "f16", "bf16"))
    i32, i8, u8, i4, u4, i2, u2, bool = map(ElementType, ("i32", "i8", "u8", "i4", "u4", "i2", "u2", "bool"))

    sum, max, min, mean, argmax, argtop = map(Reduction, ("sum", "max", "min", "mean", "argmax", "argtop"))

    where, maximum, minimum, clamp = map(Function, ("where", "maximum", "minimum", "clamp"))
    abs, sign, relu, sqrt, rsqrt = map(Function, ("abs", "sign", "relu", "sqrt", "rsqrt"))
    exp, expm1, log, log1p, sin, cos = map(Function, ("exp", "expm1", "log", "log1p", "sin", "cos"))
    tanh, sigmoid, logsigmoid, softplus, erf = map(Function, ("tanh", "sigmoid", "logsigmoid", "softplus", "erf"))
    floor, ceil, trunc, round, round_away = map(Function, ("floor", "ceil", "trunc", "round", "round_away"))
    stop_grad, ste, random = map(Function, ("stop_grad", "ste", "random"))
