"""Cases on which every host must agree: the Python runtime, a standalone Triton module and the JavaScript runtime."""

GRID = [(0, 0), (1, 0), (2, 5), (3, 3), (4, 2), (6, 4), (7, 3), (8, 1)]
CONDITIONS = {
    "A % B == 0": lambda a, b: b == 0 or a % b == 0,
    "not 2 < A <= 6 or A != B and B >= shift": lambda a, b: not 2 < a <= 6 or (a != b and b >= -3),
    "(B - A) // 2 == -1 or A % shift == -1": lambda a, b: (b - a) // 2 == -1 or a % -3 == -1,
    "A * 2 ** 60 + 1 > 2 ** 62 + shift ** 2 - 9": lambda a, b: a >= 4,
    "A > 0 and rest == 1 or near(A, B)": lambda a, b: (a > 0 and a % 3 == 1) or abs(a - b) <= 1,
    "where(A > 3, minimum(A, B), -clamp(B, 1, 4)) + (A and B) > 2": lambda a, b: a > 3 and min(a, b) >= 2,
}
# The parameters, the length of each argument, and the size of N.
OFFSETS = [
    ("a: i32[N + 1]", {"a": 4}, 3),
    ("a: i32[N + 1]", {"a": 0}, -1),
    ("a: i32[N - 1]", {"a": 0}, 1),
    ("a: i32[2 + N - pad], pad: const = 5", {"a": 4}, 7),
    ("a: i32[N - 1], b: i32[N + 1]", {"a": 0, "b": 1}, 0),
    ("a: i32[N - 2], b: i32[N - 1]", {"a": 0, "b": 0}, 1),
    ("a: i32[N + 1], b: i32[N] = 0", {"a": 4}, 3),
    ("a: i32[N|1], b: i32[N + 1]", {"a": 1, "b": 5}, 4),
    ("a: i32[N|1], b: i32[N - 2]", {"a": 1, "b": 0}, 1),
    ("a: i32[N + 1|1]", {"a": 3}, 2),
    ("a: u4[packed N + 1]", {"a": 2}, 15),
    ("a: u4[packed N], b: i32[N + 1]", {"a": 1, "b": 6}, 5),
]


def condition_program(condition):
    return f"""fn near(a, b) = abs(a - b) <= 1
    op f(a: f32[A], b: f32[B], shift: const = -3) -> (y: i32) {{
        rest = A % 3
        require {condition}
        y = A
    }}"""


def offset_program(parameters):
    return f"op f({parameters}) -> (y: i32) {{ y = N }}"
