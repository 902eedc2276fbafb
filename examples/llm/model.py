"""Runs llama.dragon: a prompt in pieces, and then one replay for each new token."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import dragonc

from .checkpoint import Config
from .devices import Device
from .weights import GROUP

SOURCE = Path(__file__).with_name("llama.dragon")
# A prompt is read this many tokens at a time, so that one set of kernels serves every length.
PIECE = 32


class Llama:
    """A model on a device, with a cache of `context` tokens."""

    def __init__(
        self,
        config: Config,
        weights: Mapping[str, np.ndarray],
        device: Device,
        context: int,
        top_k: int = 40,
        piece: int = PIECE,
    ) -> None:
        self.config, self.device, self.context = config, device, context
        # The tokens whose keys and values are in the cache.
        self._cached: list[int] = []

        ops, int4 = dragonc.load(SOURCE), "embed.table_codes" in weights
        self._embed, self._layer, self._head = (
            ops[f"{name}_int4" if int4 else name].compile(device.target) for name in ("embed", "layer", "head")
        )
        self._sample = ops["sample"].compile(device.target)
        self._top_k = min(top_k, config.words)

        self._weights = {name: device.upload(array) for name, array in weights.items()}
        self._consts = {"group": GROUP} if int4 else {}
        empty = np.zeros((2, config.cached_heads, context, config.head_width), weights["head.gain"].dtype)
        self._caches = [device.upload(empty) for _ in range(config.layers)]

        # Whatever changes between replays lies on the device.
        self._piece, self._token = (device.upload(np.zeros(count, np.int32)) for count in (piece, 1))
        self._at, self._seed = (device.upload(np.zeros((), np.int32)) for _ in range(2))
        self._temperature = device.upload(np.zeros((), np.float32))
        self._read_piece = device.record(lambda: self._decode(self._piece))
        self._step = device.record(self._predict)
        self._logits = None

    def generate(self, prompt: Sequence[int], temperature: float = 0.0, seed: int = 0) -> Iterator[int]:
        """Yield the tokens that follow, until the cache is full. A start that is cached already is not read again."""
        if not 0 < len(prompt) <= self.context:
            raise ValueError(f"a prompt has 1 to {self.context} tokens, not {len(prompt)}")
        write, (*known, token) = self.device.write, prompt
        pairs = zip(known, self._cached, strict=False)
        shared = next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(known), len(self._cached)))
        del self._cached[shared:]
        (length,) = self._piece.shape
        for start in range(shared, len(known), length):
            piece = known[start : start + length]
            # Padding lands beyond the used part of the cache, which no token sees before it is written again.
            write(self._piece, np.int32(piece + [-1] * (length - len(piece))))
            write(self._at, np.int32(start))
            self._read_piece()
            self._cached += piece

        write(self._token, np.int32([token]))
        write(self._at, np.int32(len(known)))
        write(self._seed, np.int32(seed))
        write(self._temperature, np.float32(temperature))
        while len(self._cached) < self.context:
            self._logits = self._step()
            self._cached.append(token)
            token = int(self.device.read(self._token)[0])
            yield token

    def logits(self) -> np.ndarray:
        """Return the logits from which the latest token was drawn."""
        return self.device.read(self._logits)[0]

    def _decode(self, tokens: Any) -> Any:
        config, at = self.config, self._at
        x, cosines, sines = self._embed(tokens, at, **self._arguments("embed."))
        for i, cache in enumerate(self._caches):
            weights = self._arguments(f"layers.{i}.")
            x = self._layer(x, at, cosines, sines, config.epsilon, cache, H=config.heads, **weights)
        return x

    def _predict(self) -> Any:
        weights = self._arguments("head.")
        if self.config.tied:
            weights |= {name: array for name, array in self._arguments("embed.").items() if name.startswith("table")}
        logits = self._head(self._decode(self._token), self.config.epsilon, **weights)
        self._sample(logits, self._temperature, self._seed, self._token, self._at, K=self._top_k)
        return logits

    def _arguments(self, prefix: str) -> dict[str, Any]:
        named = {name.removeprefix(prefix): array for name, array in self._weights.items() if name.startswith(prefix)}
        return named | self._consts
