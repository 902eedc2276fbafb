// --- Arguments

const isNumber = (value) => typeof value === "number" || typeof value === "boolean";
const isShape = (shape) => Array.isArray(shape) && shape.every((extent) => Number.isInteger(extent) && extent >= 0);
const defaultOf = (parameter) =>
  ({ inf: Infinity, "-inf": -Infinity, nan: NaN })[parameter.default] ?? parameter.default;

function numberFault(parameter, value) {
  if (parameter.shape.length > 0) return "is a number; expected { data, shape } or { buffer, shape }";
  if (parameter.dtype.includes("f")) return null;
  const bits = parameter.dtype === "bool" ? 1 : bitsOf(parameter.dtype);
  const low = parameter.dtype[0] === "i" ? -(2 ** (bits - 1)) : 0;
  const fits = Number.isInteger(Number(value)) && value >= low && value < low + 2 ** bits;
  return fits ? null : `is ${value}, which ${parameter.dtype} cannot hold`;
}

function bufferFault(device, { buffer, offset = 0 }, bytes) {
  if (!(buffer.usage & STORAGE)) return "needs a GPUBuffer with the usage STORAGE";
  const [memory, alignment] = [Memory.of(buffer), device.limits.minStorageBufferOffsetAlignment];
  if (!Number.isInteger(offset) || offset < 0 || offset % alignment !== 0) {
    return `has the offset ${offset}; expected bytes, in a multiple of ${alignment}`;
  }
  if (offset > 0 && memory.buffers.length > 1) return "has an offset into a tensor that lies in several buffers";
  if (memory.size >= offset + padded(bytes)) return null;
  return `has a buffer of ${memory.size} bytes; it needs ${offset + padded(bytes)}, a multiple of 16`;
}

function tensorFault(device, dtype, tensor) {
  const { data, buffer, shape, offset, dtype: given } = tensor;
  if (!isShape(shape) || !(data || buffer)) return "must be { data, shape } or { buffer, shape }, and not released";
  if (given !== undefined && given !== dtype) return `has type ${given}; expected ${dtype}`;
  if (!data) return bufferFault(device, tensor, bytesOf(dtype, shape));
  if (offset) return "has an offset, which only a buffer takes; pass data.subarray()";
  const type = data.constructor.name;
  if (!ARRAYS[dtype].includes(type)) return `has its data in a ${type}; expected ${ARRAYS[dtype].join(" or ")}`;
  return data.length === count(shape) ? null : `has ${data.length} elements, which is not the shape ${show(shape)}`;
}

function argumentFault(device, parameter, value) {
  if (value === null) return "is missing";
  if (parameter.inout && isNumber(value)) return "is written in place, so it must be a tensor";
  if (parameter.inout && isSaturated(parameter, value)) return "is written in place, so it needs an Int32Array";
  if (isNumber(value)) return numberFault(parameter, value);
  if (parameter.byValue) return "must be a number";
  const fault = tensorFault(device, storedType(parameter), value);
  if (fault) return fault;
  const rank = parameter.shape.length;
  if (rank === 0 ? count(value.shape) === 1 : value.shape.length === rank) return null;
  return `has shape ${show(value.shape)}; expected ${rank === 0 ? "one element" : `${rank} axes`}`;
}

/** A Uint32Array holds values for an `i32` tensor, and bits for a packed one. */
const isSaturated = (parameter, value) =>
  storedType(parameter) === "i32" && parameter.packedAxis === null && value?.data?.constructor.name === "Uint32Array";

function saturated(parameter, value) {
  if (!isSaturated(parameter, value)) return value;
  return { ...value, data: value.data.map((element) => Math.min(element, 2 ** 31 - 1)) };
}

/** WebGPU lets no kernel read and write one buffer through different bindings, whatever their offsets. */
function overlap(a, b) {
  if (!a?.data || !b?.data) return !a?.data && !b?.data && a?.buffer !== undefined && a.buffer === b?.buffer;
  const ends = [a.data, b.data].map((data) => data.byteOffset + data.byteLength);
  return a.data.buffer === b.data.buffer && Math.max(a.data.byteOffset, b.data.byteOffset) < Math.min(...ends);
}

/** Checks a call. Returns each parameter's value, a number for one that is left out, and the run-time sizes. */
function bind(device, program, args) {
  const refuse = (problem) => {
    throw new DragonError(`${program.name}: ${problem}`);
  };
  const names = program.parameters.map((parameter) => parameter.name);
  const given = new Map(Object.entries(args ?? {}));
  for (const name of given.keys()) {
    if (!names.includes(name)) refuse(`argument '${name}' is not one of its parameters (${names.join(", ")})`);
  }
  const [values, shapes] = [new Map(), new Map()];
  for (const parameter of program.parameters) {
    const value = given.get(parameter.name) ?? null;
    const fault = value === null && parameter.default !== null ? null : argumentFault(device, parameter, value);
    if (fault) refuse(`argument '${parameter.name}' ${fault}`);
    values.set(parameter.name, saturated(parameter, value) ?? defaultOf(parameter));
    if (value !== null && parameter.shape.length > 0) shapes.set(parameter, value.shape);
  }
  for (const { name } of program.parameters.filter(({ inout }) => inout)) {
    const other = names.find((other) => other !== name && overlap(given.get(name), given.get(other)));
    if (other) refuse(`argument '${name}' is written in place, but shares memory with '${other}'`);
  }
  const sizes = solveSizes(program, shapes);
  for (const name of program.sizes) {
    if (!sizes.has(name)) refuse(`the size of ${name} is unknown; pass an argument that has it`);
  }
  for (const [name, size] of sizes) {
    if (size < 0) refuse(`an argument is too short: ${name} would be ${size}`);
  }
  for (const { holds, text, place, shown } of program.conditions ?? []) {
    if (evaluateTerm(holds, sizes)) continue;
    const found = shown.map(({ name, value }) => `${name} = ${evaluateTerm(value, sizes)}`);
    refuse(`${place} requires ${text}, but ${found.join(", ")}`);
  }
  for (const { dividend, divisor, text } of program.requirements) {
    const [a, b] = [evaluate(dividend, sizes), evaluate(divisor, sizes)];
    if (b === 0 || a % b !== 0) refuse(`the dimension ${text} must divide exactly, but it is ${a} // ${b}`);
  }
  for (const [parameter, shape] of shapes) {
    const [actual, expected] = [show(shape), show(storedShape(parameter, sizes))];
    if (actual !== expected) refuse(`argument '${parameter.name}' has shape ${actual}; expected ${expected}`);
  }
  return { values, sizes };
}
