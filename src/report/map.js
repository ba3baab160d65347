// An address-by-time map of one memory, on a canvas: a bank holds too many ranges for an element each.

const KINDS = {
  weight: ["weights", "#7aa9e0"],
  expert: ["experts", "#6cc4d0"],
  kv_cache: ["KV cache", "#f0a13c"],
  state: ["state", "#a37ad6"],
  activation: ["activations", "#2fa37c"],
  table: ["tables", "#d96b8f"],
  control: ["control", "#c9b23a"],
  scratch: ["scratch", "#b5bcc7"],
  ring: ["weight ring", "#c3d9f2"],
  code: ["code", "#66707e"],
};
const ACTIVATION_SHADES = ["#2fa37c", "#1c7a5b", "#63c7a3"];

// Three numbers each, in order of address: buffer, distance from the last range's end, and size.
function decodeRanges(numbers, buffers) {
  const ranges = [];
  for (let at = 0, end = 0; at < numbers.length; at += 3) {
    const id = numbers[at], offset = end + numbers[at + 1], size = numbers[at + 2];
    const [name, kind, encoding, trace, first, last] = buffers[id];
    ranges.push({ id, name, kind, encoding, trace, first, last, offset, size });
    end = offset + size;
  }
  return ranges;
}

class MemoryMap {
  // `whole` is the span of addresses to show, and `limit` the end of the memory. `part` is the share of the
  // trace in view.
  constructor(canvas, ranges, whole, limit) {
    Object.assign(this, { canvas, ranges, whole, limit, span: whole, part: [0, 1], dragged: null });
    canvas.onpointerdown = event => { this.dragged = [event.offsetX, event.offsetY]; canvas.setPointerCapture(event.pointerId); };
    canvas.onpointerup = event => this.dragged && this.zoom(this.dragged, [event.offsetX, event.offsetY]);
    canvas.ondblclick = () => { this.span = whole; this.part = [0, 1]; this.draw(); };
  }

  // `trace.uses` maps a buffer to the commands that touch it.
  show(trace) {
    this.trace = trace;
    this.live = this.ranges.filter(range => range.trace === null || range.trace === trace.name);
    this.draw();
  }

  addressAt(y) {
    const [low, high] = this.span;
    return high - (high - low) * y / this.canvas.clientHeight;
  }

  partAt(x) {
    const [start, end] = this.part;
    return start + (end - start) * Math.max(0, Math.min(1, x / this.canvas.clientWidth));
  }

  // Each direction zooms only if the drag went far enough in it.
  zoom([x0, y0], [x1, y1]) {
    this.dragged = null;
    if (Math.abs(x0 - x1) >= 6) this.part = [this.partAt(Math.min(x0, x1)), this.partAt(Math.max(x0, x1))];
    if (Math.abs(y0 - y1) >= 6) {
      const low = Math.floor(this.addressAt(Math.max(y0, y1)));
      this.span = [low, Math.max(low + 64, Math.ceil(this.addressAt(Math.min(y0, y1))))];
    }
    this.draw();
  }

  draw() {
    const { canvas, trace, span: [low, high], part: [start, end] } = this;
    const width = canvas.width = canvas.clientWidth * devicePixelRatio;
    const height = canvas.height = canvas.clientHeight * devicePixelRatio;
    const pen = canvas.getContext("2d");
    const columnOf = command => Math.floor(width * (command / trace.commands.length - start) / (end - start));
    const rowOf = address => Math.round(Math.min(height, Math.max(0, height * (high - address) / (high - low))));
    const fill = (range, first, last) => {
      const top = rowOf(range.offset + range.size), left = columnOf(first);
      const right = Math.max(left + 1, columnOf(last + 1));
      pen.fillRect(left, Math.min(top, height - 1), right - left, Math.max(1, rowOf(range.offset) - top));
    };
    const visible = this.live.filter(range => range.offset < high && range.offset + range.size > low);
    // Weights go first, so that a small buffer of another kind keeps its pixel. Experts go last, or each layer's cache would hide them.
    const order = range => ({ weight: 0, expert: 2 })[range.kind] ?? 1;
    for (const range of visible.sort((a, b) => order(a) - order(b))) {
      pen.fillStyle = range.kind === "activation" ? ACTIVATION_SHADES[range.id % 3] : KINDS[range.kind][1];
      fill(range, range.first, range.last);
    }
    pen.fillStyle = "#16365c";
    for (const range of visible.filter(range => ["weight", "expert", "kv_cache", "state"].includes(range.kind))) {
      for (const command of trace.uses.get(range.id) ?? []) fill(range, command, command);
    }
    if (high > this.limit) {
      pen.fillStyle = "#b3261e55";
      pen.fillRect(0, 0, width, rowOf(this.limit));
    }
  }

  // What lies under a point. A pixel covers many ranges, so one that is in use there is preferred.
  find(x, y) {
    const commands = this.trace.commands.length;
    const commandAt = x => Math.min(commands - 1, Math.floor(commands * this.partAt(x)));
    const [first, last, low, high] = [commandAt(x), commandAt(x + 1), this.addressAt(y + 1), this.addressAt(y)];
    const under = this.live.filter(range =>
      range.offset < high && range.offset + range.size > low && range.first <= last && range.last >= first);
    const usedAt = range => this.trace.uses.get(range.id)?.find(command => command >= first && command <= last);
    const range = under.find(range => usedAt(range) !== undefined) ?? under[0];
    return { range, command: (range && usedAt(range)) ?? first, address: Math.max(0, Math.floor(low)) };
  }
}
