"""Spells sizes, and gives each quotient among them one name, which the launcher and the kernels share.

For example:

    (T + 63) // 64 * H      ->      chunks = (T + 63) // 64
                                    chunks * H
"""

from collections.abc import Callable, Collection, Mapping

from dragonc.backends.triton.emit.code import ATOM, PRODUCT, SUM, UNARY, Code, Line
from dragonc.ir.dims import Atom, Dim, Monomial, Poly, Quotient, symbols
from dragonc.kernel_ir.kernel import For, all_statements
from dragonc.kernel_ir.plan import Plan, allocated_shape
from dragonc.naming import Names

# Spells a floored division, given its spelled numerator and denominator.
Divide = Callable[[Quotient, Code, Code], Code]


class SizeHints:
    """What to call the quotients of one plan. `row_units` holds those that pad a row, each with its multiple."""

    def __init__(self, plan: Plan) -> None:
        self._counted: dict[Quotient, str] = {}
        self.row_units: dict[Quotient, int] = {}
        for kernel in (launch.kernel for launch in plan.launches):
            loops = (statement for statement in all_statements(kernel.body) if isinstance(statement, For))
            for counter in (*(coordinate for coordinate, _ in kernel.grid), *(loop.counter for loop in loops)):
                high = counter.bounds.high
                # A word such as `chunk` has a plural; an index such as `t`, or a tile of one, has none that helps.
                if high is not None and len(counter.name) > 2 and not counter.name.endswith("_tile"):
                    match high + 1:
                        case Poly(terms=[([Quotient() as count], 1)]):
                            self._counted.setdefault(count, f"{counter.name}s")
            for buffer in (buffer for buffer in kernel.writes if allocated_shape(buffer) != buffer.shape):
                match allocated_shape(buffer)[-1]:
                    case Poly(terms=[([Quotient(_, int(unit)) as count], factor)]) if factor == unit:
                        self.row_units[count] = unit

    def of(self, quotient: Quotient) -> str:
        numerator, denominator = quotient.numerator, quotient.denominator
        if quotient in self._counted:
            return self._counted[quotient]
        if isinstance(numerator, int):
            return f"{self._subject(denominator)}_{'is_zero' if numerator == 1 else f'in_{numerator}'}"
        if isinstance(denominator, int) and dict(numerator.terms).get(()) == denominator - 1:
            return f"{self._subject(numerator)}_tiles_of_{denominator}"
        return f"{self._subject(numerator)}_over_{self._subject(denominator)}"

    def of_padded(self, quotient: Quotient) -> str:
        is_alone = sum(self._subject(o.numerator) == self._subject(quotient.numerator) for o in self.row_units) == 1
        return f"{self._subject(quotient.numerator)}_padded{'' if is_alone else f'_to_{quotient.denominator}'}"

    def _subject(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return str(dim)
        atoms = (atom for monomial, _ in dim.terms for atom in monomial)
        words = (word for atom in atoms for word in self._words(atom))
        return "_".join(list(dict.fromkeys(words))[:3])

    def _words(self, atom: Atom) -> list[str]:
        if isinstance(atom, str):
            return [atom]
        return [self._counted[atom]] if atom in self._counted else symbols(atom.numerator, atom.denominator)


class SizeWriter:
    """Spells the sizes of one function, whose first lines are then `definitions`.

    Without `hints`, or where it depends on one of the host loops' `counters`, a quotient is spelled in place.
    """

    def __init__(
        self, names: Names, divide: Divide, hints: SizeHints | None = None, counters: Collection[str] = ()
    ) -> None:
        self._names, self._divide, self._hints, self._counters = names, divide, hints, frozenset(counters)
        self._row_units: Mapping[Quotient, int] = hints.row_units if hints else {}
        self._quotients: dict[tuple[Quotient, int], Code] = {}
        self._spelled: dict[Dim, Code] = {}
        self.definitions: list[Line] = []

    def spell(self, dim: Dim) -> Code:
        if dim not in self._spelled:
            self._spelled[dim] = self._sum(dim, lambda factor: factor)
        return self._spelled[dim]

    def spell_widened(self, dim: Dim, widen: Callable[[Code], Code]) -> Code:
        """Spell the size with `widen` applied to the first variable of each product."""
        return self._sum(dim, widen)

    def _sum(self, dim: Dim, first_variable: Callable[[Code], Code]) -> Code:
        if isinstance(dim, int):
            return Code(str(dim), ATOM if dim >= 0 else UNARY, True)
        text, all_factors = "", []
        for monomial, coefficient in dim.terms:
            factors = self._factors(monomial, abs(coefficient))
            if len(dim.terms) == len(factors) == 1 and coefficient > 0:
                return factors[0]
            all_factors += factors
            if len(factors) > 1:
                first = int(factors[0].text.isdigit())
                factors[first] = first_variable(factors[first])
            sign = (" - " if coefficient < 0 else " + ") if text else "-" * (coefficient < 0)
            text += sign + " * ".join(factor.inside(ATOM) for factor in factors)
        return Code(text, SUM if len(dim.terms) > 1 else PRODUCT, all(f.may_be_number for f in all_factors))

    def _factors(self, monomial: Monomial, coefficient: int) -> list[Code]:
        factors = []
        for atom in monomial:
            if isinstance(atom, str):
                # Triton turns an integer argument of 1 into a Python number, but is told not to for a counter.
                factors.append(Code(self._names.of(atom, atom), ATOM, atom not in self._counters))
            else:
                unit = self._row_units.get(atom, 1)
                unit = 1 if coefficient % unit else unit
                factors.append(self._quotient(atom, unit))
                coefficient //= unit
        return factors if coefficient == 1 and factors else [self.spell(coefficient), *factors]

    def _quotient(self, quotient: Quotient, multiple: int) -> Code:
        if (quotient, multiple) not in self._quotients:
            code = self._divide(quotient, self.spell(quotient.numerator), self.spell(quotient.denominator))
            if multiple > 1:
                code = Code(f"{code.inside(PRODUCT)} * {multiple}", PRODUCT)
            if self._hints and self._counters.isdisjoint(symbols(quotient.numerator, quotient.denominator)):
                name = self._names.fresh(self._hints.of_padded(quotient) if multiple > 1 else self._hints.of(quotient))
                self.definitions.append(Line(code.text, name))
                code = Code(name)
            self._quotients[quotient, multiple] = code
        return self._quotients[quotient, multiple]


def floor_operator(numerator: Code, denominator: Code) -> Code:
    return Code(f"{numerator.inside(PRODUCT)} // {denominator.inside(UNARY)}", PRODUCT)
