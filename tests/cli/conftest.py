import pytest

PROGRAM = """\
op scaled(x: float[B, H|1, N], w: float[H, N], bias: float[N] = 0.5, times: const = 2) -> (y: float[B, H]) {
    y[b, h] = times * sum[n](x[b, h, n] * w[h, n] + bias[n])
}

op rounded(x: float[N], scale: f32) -> (file: i8[N]) {
    file[n] = i8(round(x[n] / scale))
}
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    """A file of two ops, in a fresh working directory."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.dragon").write_text(PROGRAM)
    return "model.dragon"
