"""Which tensors a tensor needs, seeing a scan from outside: its body is hidden, and what the body reads is not."""

from collections.abc import Iterable, Sequence

from dragonc.ir.nodes import Final, InvertibleRead, Loop, Scan, Stack, Tensor, Update
from dragonc.ir.traverse import postorder, reads


class Scopes:
    def __init__(self) -> None:
        self._needs: dict[Tensor, list[Tensor]] = {}

    def needs(self, tensor: Tensor) -> list[Tensor]:
        if tensor not in self._needs:
            if isinstance(tensor, Final | Stack):
                self._needs[tensor] = self.scan_needs(tensor.scan, [tensor])
            else:
                own = reads(tensor)
                needs = [tensor.base] if isinstance(tensor, Update) else []
                needs += [read.tensor for read in own]
                needs += [read.inverse for read in own if isinstance(read, InvertibleRead)]
                self._needs[tensor] = list(dict.fromkeys(needs))
        return self._needs[tensor]

    def scan_needs(self, scan: Scan, results: Sequence[Tensor]) -> list[Tensor]:
        """Return the tensors from outside that running `scan` for `results` takes."""
        stacked = [result.value for result in results if isinstance(result, Stack)]
        tables = (scan.segments.offsets, scan.segments.numbers) if scan.segments else ()
        return list(dict.fromkeys([*scan.inits, *tables, *self.captured(scan.loop, [*scan.updates, *stacked])]))

    def captured(self, loop: Loop, roots: Iterable[Tensor]) -> list[Tensor]:
        """Return the tensors from outside `loop` that its body reads to make `roots`."""
        return [tensor for tensor in self._reached(loop, roots) if loop not in tensor.loops]

    def body(self, loop: Loop, roots: Iterable[Tensor]) -> list[Tensor]:
        """Return the tensors that each step of `loop` makes on the way to `roots`, in order, carries included."""
        return [tensor for tensor in self._reached(loop, roots) if loop in tensor.loops]

    def _reached(self, loop: Loop, roots: Iterable[Tensor]) -> list[Tensor]:
        return postorder(roots, lambda tensor: self.needs(tensor) if loop in tensor.loops else ())

    def runs(self, roots: Sequence[Tensor], loop: Loop | None = None) -> list[list[Tensor]]:
        """Return the tensors of the whole program, or of the body of `loop`, in an order to compute them.

        Each entry is one tensor, or all the results that one run of a scan gives.
        """
        return self.grouped(postorder(roots, self.needs) if loop is None else self.body(loop, roots))

    def grouped(self, order: Sequence[Tensor]) -> list[list[Tensor]]:
        """Return tensors that each come after what they need, with the results of one run of a scan together."""
        # A stacked value may read an earlier result of its own scan, so only results equally deep share a run.
        depth: dict[Tensor, int] = {}
        groups: dict[object, list[Tensor]] = {}
        group_of: dict[Tensor, object] = {}
        for tensor in order:
            depth[tensor] = max((depth.get(need, 0) for need in self.needs(tensor)), default=0)
            group_of[tensor] = tensor
            if isinstance(tensor, Final | Stack):
                depth[tensor] += 1
                group_of[tensor] = (tensor.scan, depth[tensor])
            groups.setdefault(group_of[tensor], []).append(tensor)

        def earlier(key: object) -> list[object]:
            return [group_of[need] for tensor in groups[key] for need in self.needs(tensor) if need in group_of]

        return [groups[key] for key in postorder(groups, earlier)]
