// --- Buffers

const POOLED_BYTES = 256 << 20;

const powerOfTwoBelow = (limit) => 2 ** Math.floor(Math.log2(limit));

/** A tensor's buffers: one, or several of equal size and a last, if it exceeds the device's largest buffer. */
class Memory {
  static #byFirstBuffer = new WeakMap();
  #holders = 1;

  /** The memory that a tensor's `buffer` stands for. A caller's own buffer belongs to no pool. */
  static of(buffer) {
    return Memory.#byFirstBuffer.get(buffer) ?? new Memory([buffer], null);
  }

  constructor(buffers, pool) {
    Object.assign(this, { buffers, pool, size: buffers.reduce((total, { size }) => total + size, 0) });
    if (pool) Memory.#byFirstBuffer.set(buffers[0], this);
  }

  /** The buffer that holds a byte, and the byte's offset in it. */
  locate(offset) {
    const { size } = this.buffers[0];
    return { buffer: this.buffers[Math.floor(offset / size)], offset: offset % size };
  }

  /** Cuts a range at the ends of buffers. `start` is a part's offset in the range. */
  *spans(from, bytes) {
    for (let start = 0; start < bytes; ) {
      const { buffer, offset } = this.locate(from + start);
      const size = Math.min(bytes - start, buffer.size - offset);
      yield { buffer, offset, size, start };
      start += size;
    }
  }

  retain() {
    this.#holders++;
    return this;
  }

  release() {
    if (--this.#holders > 0 || !this.pool) return;
    Memory.#byFirstBuffer.delete(this.buffers[0]);
    this.buffers.forEach((buffer) => this.pool.recycle(buffer));
  }
}

/** Spare buffers. The queue runs in order, so a buffer is free as soon as its last use has been encoded. */
class Pool {
  #device;
  #heir = null;
  #spare = [];
  #spareBytes = 0;

  constructor(device) {
    this.#device = device;
  }

  acquire(bytes, usage = STORAGE | COPY_SRC | COPY_DST) {
    const [size, limit] = [padded(bytes), this.#device.limits.maxBufferSize];
    const each = size <= limit ? size : powerOfTwoBelow(limit);
    const sizes = Array.from({ length: Math.ceil(size / each) }, (_, number) => Math.min(each, size - number * each));
    return new Memory(
      sizes.map((part) => this.#buffer(part, usage)),
      this,
    );
  }

  #buffer(size, usage) {
    const position = this.#spare.findLastIndex((buffer) => buffer.size === size && buffer.usage === usage);
    if (position < 0) return this.#device.createBuffer({ size, usage });
    this.#spareBytes -= size;
    return this.#spare.splice(position, 1)[0];
  }

  recycle(buffer) {
    if (this.#heir) return this.#heir.recycle(buffer);
    this.#spare.push(buffer);
    this.#spareBytes += buffer.size;
  }

  /** Hands all buffers, those that come back later too, to another pool. */
  dissolveInto(heir) {
    this.#heir = heir;
    this.#spare.splice(0).forEach((buffer) => heir.recycle(buffer));
  }

  /** Only between submissions: a destroyed buffer would spoil the commands that are still being encoded. */
  trim() {
    while (this.#spareBytes > POOLED_BYTES) {
      const buffer = this.#spare.shift();
      this.#spareBytes -= buffer.size;
      buffer.destroy();
    }
  }
}
