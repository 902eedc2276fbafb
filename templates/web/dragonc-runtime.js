// Runs the manifests that `dragonc compile --target wgsl` writes. It has no dependencies.

const FORMAT = "dragonc-wgsl";
const VERSIONS = [1, 2];
const WORKGROUPS_PER_AXIS = 65535;
const POOLED_BYTES = 256 << 20;

// The typed arrays that can hold each element type. Results come as the first. 16-bit floats are given as their bits.
const ARRAYS = {
  f32: ["Float32Array"],
  f16: ["Uint16Array", "Float16Array"],
  bf16: ["Uint16Array"],
  i32: ["Int32Array", "Uint32Array"],
  i8: ["Int8Array"],
  u8: ["Uint8Array"],
  bool: ["Uint8Array"],
};

export class DragonError extends Error {
  name = "DragonError";
}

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

// --- Arguments

const isNumber = (value) => typeof value === "number" || typeof value === "boolean";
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

function tensorFault(dtype, { data, buffer, shape, dtype: given }) {
  const isShape = Array.isArray(shape) && shape.every((extent) => Number.isInteger(extent) && extent >= 0);
  if (!isShape || !(data || buffer)) return "must be { data, shape } or { buffer, shape }, and not released";
  if (given !== undefined && given !== dtype) return `has type ${given}; expected ${dtype}`;
  if (data) {
    const type = data.constructor.name;
    if (!ARRAYS[dtype].includes(type)) return `has its data in a ${type}; expected ${ARRAYS[dtype].join(" or ")}`;
    return data.length === count(shape) ? null : `has ${data.length} elements, which is not the shape ${show(shape)}`;
  }
  if (!(buffer.usage & GPUBufferUsage.STORAGE)) return "needs a GPUBuffer with the usage STORAGE";
  const needed = padded(bytesOf(dtype, shape));
  return buffer.size >= needed ? null : `has a buffer of ${buffer.size} bytes; it needs ${needed}, a multiple of 16`;
}

function argumentFault(parameter, value) {
  if (value === null) return "is missing";
  if (isNumber(value)) return numberFault(parameter, value);
  if (parameter.byValue) return "must be a number";
  const fault = tensorFault(storedType(parameter), value);
  if (fault) return fault;
  const rank = parameter.shape.length;
  if (rank === 0 ? count(value.shape) === 1 : value.shape.length === rank) return null;
  return `has shape ${show(value.shape)}; expected ${rank === 0 ? "one element" : `${rank} axes`}`;
}

/** A Uint32Array holds values for an `i32` tensor, and bits for a packed one. */
function saturated(parameter, value) {
  if (parameter.packedAxis !== null || value?.data?.constructor.name !== "Uint32Array") return value;
  return { ...value, data: value.data.map((element) => Math.min(element, 2 ** 31 - 1)) };
}

/** Checks a call. Returns each parameter's value, a number for one that is left out, and the run-time sizes. */
function bind(program, args) {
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
    const fault = value === null && parameter.default !== null ? null : argumentFault(parameter, value);
    if (fault) refuse(`argument '${parameter.name}' ${fault}`);
    values.set(parameter.name, saturated(parameter, value) ?? defaultOf(parameter));
    if (value !== null && parameter.shape.length > 0) shapes.set(parameter, value.shape);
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

/** The stored form of a tensor that is `value` everywhere. */
function filled(tensor, length, value) {
  if (tensor.packedAxis !== null) {
    const lane = value & (2 ** bitsOf(tensor.dtype) - 1);
    return new Uint32Array(length).fill((0xffffffff / (2 ** bitsOf(tensor.dtype) - 1)) * lane);
  }
  if (tensor.dtype === "f16") return new Float16Array(length).fill(value);
  if (tensor.dtype === "bf16") {
    const [bits] = new Uint32Array(Float32Array.of(value).buffer);
    return new Uint16Array(length).fill((bits + 0x7fff + ((bits >>> 16) & 1)) >>> 16);
  }
  return new globalThis[ARRAYS[tensor.dtype][0]](length).fill(value);
}

// --- The device

/** One device's spare buffers, and the faults of work that has been submitted to it. */
class Context {
  static #all = new WeakMap();
  #spare = [];
  #spareBytes = 0;
  #fault = Promise.resolve(null);

  static of(device) {
    if (!Context.#all.has(device)) Context.#all.set(device, new Context(device));
    return Context.#all.get(device);
  }

  constructor(device) {
    this.device = device;
  }

  acquire(bytes, usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST) {
    const size = padded(bytes);
    const position = this.#spare.findLastIndex((buffer) => buffer.size === size && buffer.usage === usage);
    if (position >= 0) {
      this.#spareBytes -= size;
      return this.#spare.splice(position, 1)[0];
    }
    const limit = this.device.limits.maxBufferSize;
    if (size > limit) throw new DragonError(`a tensor of ${size} bytes exceeds the device's maxBufferSize of ${limit}`);
    return this.device.createBuffer({ size, usage });
  }

  recycle(buffer) {
    this.#spare.push(buffer);
    this.#spareBytes += buffer.size;
  }

  /** Only between submissions: a destroyed buffer would spoil the commands that are still being recorded. */
  trim() {
    while (this.#spareBytes > POOLED_BYTES) {
      const buffer = this.#spare.shift();
      this.#spareBytes -= buffer.size;
      buffer.destroy();
    }
  }

  write(data, usage) {
    const buffer = this.acquire(data.byteLength, usage);
    let bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
    if (bytes.length % 4 !== 0) {
      const whole = new Uint8Array(padded(bytes.length));
      whole.set(bytes);
      bytes = whole;
    }
    this.device.queue.writeBuffer(buffer, 0, bytes);
    return buffer;
  }

  /** WebGPU reports faults later, and leaves zeros or stale values behind. So they are kept for the next read. */
  watch(label, work) {
    const filters = ["validation", "out-of-memory", "internal"];
    filters.forEach((filter) => this.device.pushErrorScope(filter));
    try {
      return work();
    } finally {
      this.#fault = Promise.all([this.#fault, ...filters.map(() => this.device.popErrorScope())]).then(
        ([earlier, ...errors]) => {
          const error = errors.find(Boolean);
          return earlier ?? (error ? new DragonError(`${label}: ${error.message}`) : null);
        },
      );
    }
  }

  async read(source, bytes) {
    const staging = this.watch("read", () => {
      const buffer = this.acquire(bytes, GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST);
      const encoder = this.device.createCommandEncoder();
      encoder.copyBufferToBuffer(source, 0, buffer, 0, buffer.size);
      this.device.queue.submit([encoder.finish()]);
      return buffer;
    });
    const lost = (error) => new DragonError(`the device failed or was lost: ${error.message}`);
    const faults = await Promise.all([this.#fault, staging.mapAsync(GPUMapMode.READ).catch(lost)]);
    if (faults.some(Boolean)) {
      this.#fault = Promise.resolve(null);
      throw faults.find(Boolean);
    }
    const copy = staging.getMappedRange().slice(0, bytes);
    staging.unmap();
    this.recycle(staging);
    return copy;
  }
}

export class DeviceTensor {
  #context;

  constructor(context, buffer, dtype, shape) {
    this.#context = context;
    Object.assign(this, { buffer, dtype, shape });
  }

  async read() {
    if (this.buffer === null) throw new DragonError("the tensor was released");
    const bytes = await this.#context.read(this.buffer, bytesOf(this.dtype, this.shape));
    return { data: new globalThis[ARRAYS[this.dtype][0]](bytes), shape: this.shape, dtype: this.dtype };
  }

  release() {
    if (this.buffer !== null) this.#context.recycle(this.buffer);
    this.buffer = null;
    this.#context.trim();
  }
}

export function upload(device, tensor) {
  const type = tensor?.data?.constructor.name;
  const dtype = tensor?.dtype ?? Object.keys(ARRAYS).find((name) => ARRAYS[name].includes(type));
  const fault = tensor?.data && ARRAYS[dtype] ? tensorFault(dtype, tensor) : "must be { data, shape } of a known type";
  if (fault) throw new DragonError(`upload: the tensor ${fault}`);
  const context = Context.of(device);
  const buffer = context.watch("upload", () => context.write(tensor.data));
  return new DeviceTensor(context, buffer, dtype, [...tensor.shape]);
}

let sharedDevice = null;

export function defaultDevice() {
  sharedDevice ??= (async () => {
    const adapter = await globalThis.navigator?.gpu?.requestAdapter({ powerPreference: "high-performance" });
    if (!adapter) {
      throw new DragonError("This browser has no WebGPU. It needs a recent browser, and a page on https or localhost.");
    }
    const { maxBufferSize, maxStorageBufferBindingSize } = adapter.limits;
    return adapter.requestDevice({ requiredLimits: { maxBufferSize, maxStorageBufferBindingSize } });
  })();
  return sharedDevice;
}

// --- Running a program

/** The steps with their repeats written out, each beside the sizes that it sees. */
function* unrolled(steps, sizes) {
  for (const step of steps) {
    const rounds = step.op === "repeat" ? evaluate(step.count, sizes) : 0;
    for (let round = 0; round < rounds; round++) yield* unrolled(step.steps, new Map(sizes).set(step.counter, round));
    if (step.op !== "repeat") yield [step, sizes];
  }
}

/** One call's commands. */
class Submission {
  buffers = new Map();
  #borrowed = [];
  #pass = null;

  constructor(context, program, pipelines, values) {
    Object.assign(this, { context, program, pipelines, values });
    this.encoder = context.device.createCommandEncoder();
  }

  /** Uploads reach the queue before any command, so they must all be made before a scratch buffer is recycled. */
  borrow(data, usage) {
    const buffer = this.context.write(data, usage);
    this.#borrowed.push(buffer);
    return buffer;
  }

  allocate({ buffer: name }, sizes) {
    this.buffers.set(name, this.context.acquire(evaluate(this.program.buffers[name].bytes, sizes)));
  }

  release({ buffer: name }) {
    this.context.recycle(this.buffers.get(name));
  }

  copy({ from, fromOffset, to, toOffset, bytes }, sizes) {
    this.#endPass();
    const [start, destination, length] = [fromOffset, toOffset, bytes].map((size) => evaluate(size, sizes));
    this.encoder.copyBufferToBuffer(this.buffers.get(from), start, this.buffers.get(to), destination, length);
  }

  dispatch(step, sizes) {
    const workgroups = evaluate(step.workgroups, sizes);
    if (workgroups <= 0) return;
    const [kernel, pipeline] = [this.program.kernels[step.kernel], this.pipelines[step.kernel]];
    const entries = kernel.bindings.map(({ binding, buffer, offset, bytes }) => ({
      binding,
      resource: { buffer: this.buffers.get(buffer), offset: evaluate(offset, sizes), size: evaluate(bytes, sizes) },
    }));
    if (kernel.uniforms.length > 0) entries.push({ binding: 0, resource: { buffer: this.#uniforms(kernel, sizes) } });
    const rows = Math.ceil(workgroups / WORKGROUPS_PER_AXIS);
    this.#pass ??= this.encoder.beginComputePass();
    this.#pass.setPipeline(pipeline);
    this.#pass.setBindGroup(
      0,
      this.context.device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }),
    );
    this.#pass.dispatchWorkgroups(Math.ceil(workgroups / rows), rows);
  }

  submit() {
    this.#endPass();
    this.context.device.queue.submit([this.encoder.finish()]);
    this.#borrowed.forEach((buffer) => this.context.recycle(buffer));
    this.context.trim();
  }

  #uniforms(kernel, sizes) {
    const view = new DataView(new ArrayBuffer(4 * kernel.uniforms.length));
    kernel.uniforms.forEach(({ size, parameter, type }, position) => {
      const value = parameter === undefined ? evaluate(size, sizes) : this.values.get(parameter);
      view[type === "f32" ? "setFloat32" : "setInt32"](4 * position, value, true);
    });
    return this.borrow(view, GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST);
  }

  #endPass() {
    this.#pass?.end();
    this.#pass = null;
  }
}

class Op {
  #program;
  #pipelines;

  constructor(device, program, pipelines, gradient) {
    Object.assign(this, { name: program.name, device, gradient });
    this.#program = program;
    this.#pipelines = pipelines;
  }

  dispatch(args) {
    const [program, context] = [this.#program, Context.of(this.device)];
    const { values, sizes } = bind(program, args);
    return context.watch(this.name, () => {
      const call = new Submission(context, program, this.#pipelines, values);
      for (const parameter of program.parameters.filter(({ byValue }) => !byValue)) {
        const value = values.get(parameter.name);
        const data = isNumber(value) ? filled(parameter, count(storedShape(parameter, sizes)), value) : value.data;
        call.buffers.set(parameter.name, data ? call.borrow(data) : value.buffer);
      }
      const results = program.results.map((result) => {
        call.allocate({ buffer: result.name }, sizes);
        const buffer = call.buffers.get(result.name);
        return [result.name, new DeviceTensor(context, buffer, storedType(result), storedShape(result, sizes))];
      });
      for (const [step, seen] of unrolled(program.steps, sizes)) call[step.op](step, seen);
      call.submit();
      return Object.fromEntries(results);
    });
  }

  async run(args) {
    const results = Object.entries(this.dispatch(args));
    try {
      return Object.fromEntries(await Promise.all(results.map(async ([name, tensor]) => [name, await tensor.read()])));
    } finally {
      results.forEach(([, tensor]) => tensor.release());
    }
  }
}

// --- Loading

async function fetched(url) {
  const response = await fetch(url).catch((error) => ({ ok: false, status: error.message }));
  if (!response.ok) throw new DragonError(`cannot load ${url}: ${response.status}`);
  return response;
}

const PACKED_DOT = "packed_4x8_integer_dot_product";
const PLAIN_DOT = `fn dot4I8Packed(a: u32, b: u32) -> i32 {
  let up = vec4u(24, 16, 8, 0);
  return dot((vec4(i32(a)) << up) >> vec4u(24), (vec4(i32(b)) << up) >> vec4u(24));
}`.replaceAll("\n", "");

async function createPipeline(device, kernel, manifestUrl) {
  let code = await (await fetched(new URL(kernel.file, manifestUrl))).text();
  // On one line, so that errors keep their line numbers.
  if (!navigator.gpu.wgslLanguageFeatures?.has(PACKED_DOT)) code = code.replace(`requires ${PACKED_DOT};`, PLAIN_DOT);
  const module = device.createShaderModule({ code, label: kernel.name });
  const error = (await module.getCompilationInfo()).messages.find(({ type }) => type === "error");
  if (error) throw new DragonError(`${kernel.file}:${error.lineNum}:${error.linePos}: ${error.message}`);
  const bindings = kernel.uniforms.length > 0 ? [{ binding: 0, type: "uniform" }, ...kernel.bindings] : kernel.bindings;
  const entries = bindings.map(({ binding, type }) => ({
    binding,
    visibility: GPUShaderStage.COMPUTE,
    buffer: { type },
  }));
  const layout = device.createPipelineLayout({ bindGroupLayouts: [device.createBindGroupLayout({ entries })] });
  return device.createComputePipelineAsync({ layout, compute: { module, entryPoint: kernel.name } }).catch((fault) => {
    throw new DragonError(`${kernel.file}: ${fault.message}`);
  });
}

export async function loadOp(manifestUrl, device) {
  device ??= await defaultDevice();
  const url = new URL(manifestUrl, globalThis.location?.href);
  const manifest = await (await fetched(url)).json().catch(() => null);
  if (manifest?.format !== FORMAT || !VERSIONS.includes(manifest.version)) {
    throw new DragonError(`${url} is not a ${FORMAT} manifest of version ${VERSIONS.join(" or ")}; compile the op again`);
  }
  const build = async (program, gradient) => {
    const pipelines = await Promise.all(program.kernels.map((kernel) => createPipeline(device, kernel, url)));
    return new Op(device, program, pipelines, gradient);
  };
  return build(manifest.forward, manifest.gradient ? await build(manifest.gradient) : undefined);
}
