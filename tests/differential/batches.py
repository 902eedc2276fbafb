"""Programs whose work depends on data: scans by segments, masks on documents, and weights that each row picks."""

import re
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from tests.differential.memories import Memory
from tests.differential.programs import EXACT_BITS, SIZES, Writer, case_of
from tests.differential.scope import MOST_POINTS
from tests.differential.terms import Term, binders


def _with_index(text, name, index):
    """Puts the index first wherever the name stands, and gives that wider tensor a name of its own."""
    text = re.sub(rf"\b{name}\[", f"{name}_each[{index}, ", text)
    return re.sub(rf"\b{name}\b", f"{name}_each[{index}]", text)


class _BatchWriter(Writer):
    def statement(self):
        scans = self.linear_scan, self.running, self.general_scan, lambda: Memory(self).write()
        return self.pick(*scans, self.routed, self.routed, self.documents, self.map)()

    def _integers_in(self, name, dims, values):
        self.declarations[name], self.arguments[name] = f"i32[{', '.join(dims)}]", np.asarray(values, np.int32)
        self.anchored.update(dims)
        return name

    @contextmanager
    def scan(self, step):
        """Runs the scan by segments. After it, each carried name is its mean over them."""
        first = len(self.lines)
        with super().scan(step):
            yield
        count, n, steps = self.pick(1, 2, 3, 5), self.name("i"), self.points(step.values())
        values = self.rng.integers(-1, steps + 2, count + 1)
        values = self.pick(np.sort(values), [0, *np.sort(values)[1:-1], steps], values)
        offsets = self._integers_in(self.name("offsets"), [str(count + 1)], values)
        self.lines[first] = re.sub(r"( reverse)? \{", rf" by {n} in {offsets}\g<0>", self.lines[first])
        for name in dict.fromkeys(re.findall(r"(?m)^ +(s\d+)\b", "\n".join(self.lines[first:]))):
            start = next(at for at, line in enumerate(self.lines) if re.match(rf" +{name}\b", line))
            left, right = self.lines[start].split(" = ", 1)
            self.lines[start] = f"{_with_index(left, name, f'{n} < {count}')} = ({right}) * (1.0 - {n} * 0.125)"
            self.lines[first:] = [_with_index(line, name, n) for line in self.lines[first:]]
            self.lines.append(f"{left} = mean[{n}]({_with_index(re.sub(r' < [^],]+', '', left.strip()), name, n)})")

    def routed(self):
        rows = self.new_axes(self.pick(1, 1, 2), most=300)
        over, columns = (self.new_axes(1, rows.values(), 3000) for _ in range(2))
        experts, shape = self.pick(1, 2, 4), [self.size(dim) for dim in rows.values()]
        picks = self._integers_in(self.name("k"), list(rows.values()), self.rng.integers(-1, experts + 1, shape))
        weights = self.parameter("float", [str(experts), *over.values(), *columns.values()])
        weight = weights.at([f"{picks}[{', '.join(rows)}]", *over, *columns])
        row = self.read("float", {**dict(list(rows.items())[: self.pick(1, 2)]), **over}, whole=True)
        return self.define({**rows, **columns}, self.summed(over, row.within(1).times(weight)).within(256))

    def documents(self):
        rows = self.new_axes(1)
        ((t, length),), s = rows.items(), self.name("i")
        ids = self.rng.integers(0, self.pick(2, 5), self.size(length))
        doc = self._integers_in(self.name("k"), [length], self.pick(np.sort(ids), ids))
        masks = f"{doc}[{s}] == {doc}[{t}]", f"{s} <= {t} and {doc}[{s}] == {doc}[{t}]", f"{doc}[{t}] * 7 <= {s}"
        pairs, over = {**rows, s: length}, {s: length}
        score = self._contraction(pairs, 0, False).within(4).text
        width = self.new_axes(1, pairs.values(), MOST_POINTS)
        value = self.read("float", {**over, **width}, whole=True).within(1).text
        mixed = f"sum{binders(over)}(where({self.pick(*masks)}, tanh({score}), 0.0) * {value})"
        return self.define({**rows, **width}, Term(f"{mixed} / {self.points([length])}", 1))


@st.composite
def batch_cases(draw, precision="f32", sizes=SIZES):
    writer = _BatchWriter.with_drawn_sizes(draw, sizes, EXACT_BITS[precision])
    return replace(case_of(writer, precision, most_statements=2), follows_data=True)
