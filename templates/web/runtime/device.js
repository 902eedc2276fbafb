// --- The device and its tensors

const bytesIn = (data) => new Uint8Array(data.buffer, data.byteOffset, data.byteLength);

/** One device's spare buffers, the recording that is being made, and the faults of submitted work. */
class Context {
  static #all = new WeakMap();
  #fault = Promise.resolve(null);
  recording = null;
  copier = null;

  static of(device) {
    if (!Context.#all.has(device)) Context.#all.set(device, new Context(device));
    return Context.#all.get(device);
  }

  constructor(device) {
    Object.assign(this, { device, pool: new Pool(device) });
  }

  /** The most that one binding can cover, wherever in a tensor it starts at a multiple of that. */
  get pageBytes() {
    const { maxStorageBufferBindingSize, maxBufferSize } = this.device.limits;
    return powerOfTwoBelow(Math.min(maxStorageBufferBindingSize, maxBufferSize));
  }

  refuseWhileRecording(action) {
    if (!this.recording) return;
    throw new DragonError(`${action} cannot be recorded, since only dispatch() is; call it outside record()`);
  }

  write(memory, data, from = 0) {
    let bytes = bytesIn(data);
    if (bytes.length % 4 !== 0) {
      bytes = new Uint8Array(Math.ceil(bytes.length / 4) * 4);
      bytes.set(bytesIn(data));
    }
    for (const { buffer, offset, size, start } of memory.spans(from, bytes.length)) {
      this.device.queue.writeBuffer(buffer, offset, bytes, start, size);
    }
  }

  upload(data, usage) {
    const memory = this.pool.acquire(data.byteLength, usage);
    this.write(memory, data);
    return memory;
  }

  /** WebGPU reports faults later, and leaves zeros or stale values behind. So they are kept for the next read. */
  watch(label, work) {
    const filters = ["validation", "out-of-memory", "internal"];
    filters.forEach((filter) => this.device.pushErrorScope(filter));
    try {
      return work();
    } finally {
      const scopes = filters.map(() => this.device.popErrorScope().catch((error) => error));
      this.#fault = Promise.all([this.#fault, ...scopes]).then(([earlier, ...errors]) => {
        const error = errors.find(Boolean);
        return earlier ?? (error ? new DragonError(`${label}: ${error.message}`) : null);
      });
    }
  }

  async read(source, bytes) {
    const spans = [...source.spans(0, padded(bytes))];
    const stagings = this.watch("read", () => {
      const encoder = this.device.createCommandEncoder();
      const copies = spans.map(({ buffer, offset, size }) => {
        const staging = this.pool.acquire(size, MAP_READ | COPY_DST);
        encoder.copyBufferToBuffer(buffer, offset, staging.buffers[0], 0, size);
        return staging;
      });
      this.device.queue.submit([encoder.finish()]);
      return copies;
    });
    const lost = (error) => new DragonError(`the device failed or was lost: ${error.message}`);
    const mapped = stagings.map(({ buffers }) => buffers[0].mapAsync(READ_MODE).catch(lost));
    const faults = await Promise.all([this.#fault, ...mapped]);
    if (faults.some(Boolean)) {
      this.#fault = Promise.resolve(null);
      throw faults.find(Boolean);
    }
    const copy = new Uint8Array(bytes);
    stagings.forEach((staging, number) => {
      const [[buffer], { start }] = [staging.buffers, spans[number]];
      copy.set(new Uint8Array(buffer.getMappedRange()).subarray(0, bytes - start), start);
      buffer.unmap();
      staging.release();
    });
    return copy.buffer;
  }

  /** Waits for the submitted work. Only a read shows that the device still lives. */
  async finish() {
    const probe = this.pool.acquire(0);
    await this.read(probe, 0).finally(() => probe.release());
  }
}

export class DeviceTensor {
  #context;
  #memory;

  constructor(context, memory, dtype, shape) {
    this.#context = context;
    this.#memory = memory;
    Object.assign(this, { buffer: memory.buffers[0], dtype, shape });
  }

  #check(action) {
    if (this.buffer === null) throw new DragonError("the tensor was released");
    this.#context.refuseWhileRecording(action);
  }

  read() {
    this.#context.refuseWhileRecording("read()");
    return this.#read();
  }

  async #read() {
    this.#check("read()");
    const bytes = await this.#context.read(this.#memory, bytesOf(this.dtype, this.shape));
    return { data: new globalThis[ARRAYS[this.dtype][0]](bytes), shape: this.shape, dtype: this.dtype };
  }

  write(values) {
    this.#check("write()");
    const [context, { dtype, shape }] = [this.#context, this];
    const element = { dtype, shape: [], packedAxis: null };
    const fault = isNumber(values)
      ? numberFault(element, values)
      : ArrayBuffer.isView(values)
        ? tensorFault(context.device, dtype, { data: values, shape })
        : "must be a number or a typed array";
    if (fault) throw new DragonError(`write: the value ${fault}`);
    const data = isNumber(values) ? filled(element, count(shape), values) : values;
    context.watch("write", () => context.write(this.#memory, data));
  }

  release() {
    if (this.buffer !== null) this.#memory.release();
    this.buffer = null;
    this.#context.pool.trim();
  }
}

export function upload(device, tensor) {
  const type = tensor?.data?.constructor.name;
  const dtype = tensor?.dtype ?? Object.keys(ARRAYS).find((name) => ARRAYS[name].includes(type));
  const isKnown = tensor?.data && ARRAYS[dtype];
  const fault = isKnown ? tensorFault(device, dtype, tensor) : "must be { data, shape } of a known type";
  if (fault) throw new DragonError(`upload: the tensor ${fault}`);
  const context = Context.of(device);
  const memory = context.watch("upload", () => context.upload(tensor.data));
  return new DeviceTensor(context, memory, dtype, [...tensor.shape]);
}

async function requestDevice() {
  const adapter = await globalThis.navigator?.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) {
    throw new DragonError(
      "This browser has no WebGPU. It needs a recent browser, and a page on https or localhost. " +
        "Outside a browser, pass a device to load().",
    );
  }
  const { maxBufferSize, maxStorageBufferBindingSize, maxStorageBuffersPerShaderStage } = adapter.limits;
  const requiredLimits = { maxBufferSize, maxStorageBufferBindingSize, maxStorageBuffersPerShaderStage };
  return adapter.requestDevice({ requiredLimits });
}

/** A loss is reported a moment after it happens, so this waits for one answer from the device. */
function isAlive(device) {
  device.pushErrorScope("validation");
  const answered = device.popErrorScope().then(() => true);
  return Promise.race([device.lost.then(() => false), answered]).catch(() => false);
}

let sharedDevice = Promise.resolve(null);

export function defaultDevice() {
  sharedDevice = sharedDevice
    .catch(() => null)
    .then(async (device) => (device && (await isAlive(device)) ? device : requestDevice()));
  return sharedDevice;
}
