// --- Commands and recordings

const WORKGROUPS_PER_AXIS = 65535;
// Copies of this runtime share the key, so that each sees when another is recording.
const IS_RECORDING = Symbol.for("dragonc.isRecording");

/** The steps with their repeats written out, each beside the sizes that it sees. */
function* unrolled(steps, sizes) {
  for (const step of steps) {
    const rounds = step.op === "repeat" ? evaluate(step.count, sizes) : 0;
    for (let round = 0; round < rounds; round++) yield* unrolled(step.steps, new Map(sizes).set(step.counter, round));
    if (step.op !== "repeat") yield [step, sizes];
  }
}

/** Dispatches with their bind groups, which can be submitted any number of times. Their scratch comes from `pool`. */
class Batch {
  results = [];
  #dispatches = [];
  #held = [];

  constructor(context, pool) {
    Object.assign(this, { context, pool });
  }

  /** Uploads reach the queue before any command, so a call must make them before it recycles a scratch buffer. */
  upload(data, usage) {
    const memory = this.context.upload(data, usage);
    this.#held.push(memory);
    return memory;
  }

  /** Keeps an argument's memory from other uses, even if its tensor is released. */
  borrow(buffer) {
    const memory = Memory.of(buffer);
    if (memory.pool !== this.pool) this.#held.push(memory.retain());
    return memory;
  }

  add(pipeline, entries, uniforms, workgroups) {
    if (uniforms.byteLength > 0) {
      entries.push({ binding: 0, resource: { buffer: this.upload(uniforms, UNIFORM | COPY_DST).buffers[0] } });
    }
    const group = this.context.device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries });
    const rows = Math.ceil(workgroups / WORKGROUPS_PER_AXIS);
    this.#dispatches.push({ pipeline, group, columns: Math.ceil(workgroups / rows), rows });
  }

  /** Runs `work`, and takes back the dispatches that it added if it fails. */
  addAllOrNone(work) {
    const before = this.#dispatches.length;
    try {
      return work();
    } catch (error) {
      this.#dispatches.length = before;
      throw error;
    }
  }

  submit() {
    const encoder = this.context.device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    for (const { pipeline, group, columns, rows } of this.#dispatches) {
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, group);
      pass.dispatchWorkgroups(columns, rows);
    }
    pass.end();
    this.context.device.queue.submit([encoder.finish()]);
  }

  release() {
    this.#held.splice(0).forEach((memory) => memory.release());
    this.context.pool.trim();
  }
}

/** Adds one call's steps to a batch. `places` holds each buffer's memory, and its offset there. */
class Call {
  places = new Map();

  constructor(batch, program, kernels, values) {
    Object.assign(this, { batch, context: batch.context, program, kernels, values });
  }

  allocate({ buffer: name }, sizes) {
    const memory = this.batch.pool.acquire(evaluate(this.program.buffers[name].bytes, sizes));
    this.places.set(name, { memory, offset: 0 });
    return memory;
  }

  release({ buffer: name }) {
    this.places.get(name).memory.release();
  }

  copy({ from, fromOffset, to, toOffset, bytes }, sizes) {
    const { device, pageBytes } = this.context;
    const [starts, length] = [[fromOffset, toOffset].map((size) => evaluate(size, sizes)), evaluate(bytes, sizes)];
    this.context.copier ??= createCopier(device);
    for (let done = 0; done < length; ) {
      const ends = [from, to].map((name, side) => this.#locate(name, starts[side] + done));
      const size = Math.min(length - done, ...ends.map(({ offset }) => pageBytes - (offset % pageBytes)));
      const skipped = ends.map(({ offset }) => offset % device.limits.minStorageBufferOffsetAlignment);
      const entries = ends.map(({ buffer, offset }, side) => ({
        binding: 1 + side,
        resource: { buffer, offset: offset - skipped[side], size: size + skipped[side] },
      }));
      const words = Uint32Array.from([...skipped, size], (part) => part / 4);
      this.batch.add(this.context.copier, entries, words, Math.ceil(size / 4 / COPIER_THREADS));
      done += size;
    }
  }

  dispatch(step, sizes) {
    const workgroups = evaluate(step.workgroups, sizes);
    if (workgroups <= 0) return;
    const kernel = this.kernels[step.kernel];
    const paged = kernel.bindings.map((binding) => this.#entries(binding, sizes));
    const [entries, most] = [paged.flat(), this.context.device.limits.maxStorageBuffersPerShaderStage];
    if (entries.length > most) {
      this.#refuse(`the kernel ${kernel.name} needs ${entries.length} bindings, and the device has ${most}`);
    }
    const pages = paged.map(({ length }) => length);
    this.batch.add(kernel.pipeline(pages, this.context.pageBytes), entries, this.#uniforms(kernel, sizes), workgroups);
  }

  #refuse(problem) {
    throw new DragonError(`${this.program.name}: ${problem}; fix its sizes with --dim, or split the call`);
  }

  #locate(name, at) {
    const { memory, offset } = this.places.get(name);
    return memory.locate(offset + at);
  }

  /** The bind group's entries for one binding of the manifest: several, if it is more than the device can bind. */
  #entries({ binding, buffer: name, type, offset, bytes }, sizes) {
    const [start, size] = [evaluate(offset, sizes), evaluate(bytes, sizes)];
    const [first, { device, pageBytes }] = [this.#locate(name, start), this.context];
    if (size <= Math.min(device.limits.maxStorageBufferBindingSize, first.buffer.size - first.offset)) {
      return [{ binding, resource: { ...first, size } }];
    }
    if (type === "storage") this.#refuse(`it writes ${size} bytes to '${name}', more than the device binds at once`);
    return Array.from({ length: Math.ceil(size / pageBytes) }, (_, page) => ({
      binding: pageBinding(binding, page),
      resource: { ...this.#locate(name, start + page * pageBytes), size: Math.min(pageBytes, size - page * pageBytes) },
    }));
  }

  #uniforms(kernel, sizes) {
    const view = new DataView(new ArrayBuffer(4 * kernel.uniforms.length));
    kernel.uniforms.forEach(({ size, parameter, type }, position) => {
      const value = parameter === undefined ? evaluate(size, sizes) : this.values.get(parameter);
      view[type === "f32" ? "setFloat32" : "setInt32"](4 * position, value, true);
    });
    return view;
  }
}

class Recording {
  #batch;
  #returned;

  constructor(batch, returned) {
    this.#batch = batch;
    this.#returned = returned;
  }

  replay() {
    if (!this.#batch) throw new DragonError("the recording was released");
    this.#batch.context.refuseWhileRecording("replay()");
    this.#batch.context.watch("replay", () => this.#batch.submit());
    return this.#returned;
  }

  release() {
    this.#batch?.pool.dissolveInto(this.#batch.context.pool);
    this.#batch?.results.forEach((tensor) => tensor.release());
    this.#batch?.release();
    this.#batch = null;
  }
}

export function record(device, calls) {
  const context = Context.of(device);
  context.refuseWhileRecording("record()");
  // With a pool of its own, no other call ever gets a buffer that a replay writes.
  const batch = (context.recording = new Batch(context, new Pool(device)));
  const wasRecording = globalThis[IS_RECORDING];
  globalThis[IS_RECORDING] = true;
  try {
    const returned = calls();
    if (returned instanceof Promise) throw new DragonError("record() takes a function that is not async");
    return new Recording(batch, returned);
  } catch (error) {
    new Recording(batch).release();
    throw error;
  } finally {
    context.recording = null;
    globalThis[IS_RECORDING] = wasRecording;
  }
}
