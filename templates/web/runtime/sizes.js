// --- Sizes

const OPERATORS = {
  add: (a, b) => a + b,
  mul: (a, b) => a * b,
  max: (a, b) => Math.max(a, b),
  floordiv: (a, b) => (b === 0 ? 0 : Math.floor(a / b)),
};

function evaluate(size, sizes) {
  if (typeof size === "number") return size;
  if (typeof size === "string") return sizes.get(size);
  const [operator, ...operands] = size;
  return operands.map((operand) => evaluate(operand, sizes)).reduce(OPERATORS[operator]);
}

// Conditions are decided in BigInts, which never round. A truth is 1n or 0n.
const modulo = (a, b) => (b ? ((a % b) + b) % b : 0n);
const EXACT_OPERATORS = {
  add: (a, b) => a + b,
  sub: (a, b) => a - b,
  mul: (a, b) => a * b,
  pow: (a, b) => a ** b,
  floordiv: (a, b) => (b ? (a - modulo(a, b)) / b : 0n),
  mod: modulo,
  min: (a, b) => (a < b ? a : b),
  max: (a, b) => (a < b ? b : a),
  lt: (a, b) => a < b,
  le: (a, b) => a <= b,
  eq: (a, b) => a === b,
  ne: (a, b) => a !== b,
  and: (a, b) => Boolean(a && b),
  or: (a, b) => Boolean(a || b),
  where: (condition, a, b) => (condition ? a : b),
};

function evaluateTerm(term, sizes) {
  if (!Array.isArray(term)) return BigInt(evaluate(term, sizes));
  const [operator, ...operands] = term;
  return BigInt(EXACT_OPERATORS[operator](...operands.map((operand) => evaluateTerm(operand, sizes))));
}

const count = (shape) => shape.reduce(OPERATORS.mul, 1);
const show = (shape) => `[${shape.join(", ")}]`;
const padded = (bytes) => Math.max(Math.ceil(bytes / 16), 1) * 16;
const bitsOf = (dtype) => (dtype === "bool" ? 8 : Number(dtype.match(/\d+/)[0]));
const bytesOf = (dtype, shape) => (count(shape) * bitsOf(dtype)) / 8;
const lanesOf = (tensor) => 32 / bitsOf(tensor.dtype);
const storedType = (tensor) => (tensor.packedAxis === null ? tensor.dtype : "i32");
const ownSize = (tensor, axis) => tensor.broadcast.find((entry) => entry.axis === axis)?.size;

function storedShape(tensor, sizes) {
  return tensor.shape.map((dim, axis) => {
    const extent = Math.max(evaluate(ownSize(tensor, axis) ?? dim, sizes), 0);
    return axis === tensor.packedAxis ? Math.ceil(extent / lanesOf(tensor)) : extent;
  });
}

/** The name and the offset of a size such as `N` or `N + 1`. */
function nameAndOffset(dim) {
  if (typeof dim === "string") return [dim, 0];
  const isShifted = dim.length === 3 && dim[0] === "add" && typeof dim[1] === "string" && typeof dim[2] === "number";
  return isShifted ? dim.slice(1) : [];
}

// What an axis says about its dimension, the surest first. An empty `N - 2` is vague, since it fits several sizes.
const [PLAIN, OFFSET, BROADCAST, PACKED, SINGLE, VAGUE] = Array(6).keys();

/** The size of `N` by an axis `N + offset`, after how sure that is. An argument that is left out has no `length`. */
function offer(parameter, axis, offset, length) {
  const broadcasts = ownSize(parameter, axis) !== undefined;
  if (broadcasts && (length ?? 1) === 1) return [offset ? VAGUE : SINGLE, Math.max(1 - offset, 0)];
  if (length === undefined) return [];
  if (axis === parameter.packedAxis) return [PACKED, length * lanesOf(parameter) - offset];
  if (offset < 0 && length === 0) return [VAGUE, -offset];
  return [broadcasts ? BROADCAST : offset ? OFFSET : PLAIN, length - offset];
}

function solveSizes(program, shapes) {
  const [sizes, evidences] = [new Map(), new Map()];
  for (const parameter of program.parameters) {
    parameter.shape.forEach((dim, axis) => {
      const [name, offset] = nameAndOffset(dim);
      const [evidence, size] = name ? offer(parameter, axis, offset, shapes.get(parameter)?.[axis]) : [];
      const held = evidences.get(name) ?? Infinity;
      const isTighter = evidence === held && [PACKED, VAGUE].includes(held) && size < sizes.get(name);
      if (evidence < held || isTighter) {
        evidences.set(name, evidence);
        sizes.set(name, size);
      }
    });
  }
  const givenFirst = [...shapes.keys(), ...program.parameters];
  for (const parameter of givenFirst) {
    for (const { axis, size } of parameter.broadcast) {
      if (sizes.has(size)) continue;
      sizes.set(size, shapes.get(parameter)?.[axis] === 1 ? 1 : Math.max(evaluate(parameter.shape[axis], sizes), 0));
    }
  }
  return sizes;
}
