// Fills the page. Names come from the model's file, so they only ever reach it as text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const { summary } = data;
const { dram, l1, weights, estimate, experts, pool, drafts, chips } = summary;
data.experts.forEach(id => { data.buffers[id][1] = "expert"; });
const byId = id => document.getElementById(id);

function add(parent, tag, text = "", style = {}) {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  Object.assign(element.style, style);
  return element;
}

function decimal(bytes) {
  if (bytes < 1e3) return `${bytes} B`;
  if (bytes < 1e6) return `${(bytes / 1e3).toFixed(1)} kB`;
  return bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(2)} GB`;
}
const binary = bytes => `${(bytes / 1024).toFixed(1)} KiB`;
const hex = address => `0x${address.toString(16)}`;
const times = (bytes, base) => `${(bytes === base ? 1 : bytes / base).toFixed(3)}×`;

function onHover(element, describe) {
  const tip = byId("tip");
  element.onpointermove = event => {
    tip.textContent = describe(event).join("\n");
    tip.hidden = false;
    const { clientWidth, clientHeight } = document.documentElement;
    const beside = (at, size, room) => `${Math.max(0, at + 14 + size > room ? at - 14 - size : at + 14)}px`;
    tip.style.left = "0";
    tip.style.left = beside(event.clientX, tip.offsetWidth, clientWidth);
    tip.style.top = beside(event.clientY, tip.offsetHeight, clientHeight);
  };
  element.onpointerleave = () => { tip.hidden = true; };
}

function showSummary() {
  document.title = byId("title").textContent = data.title;
  byId("verdict").textContent = data.verdict;
  byId("verdict").classList.toggle("refused", !summary.fits);
  const expert = experts?.bytes ?? 0;
  const parts = { weight: dram.weights - expert, expert, kv_cache: dram.kv_cache, state: dram.state, activation: dram.activations, table: dram.tables };
  for (const [kind, [label, background]] of Object.entries(KINDS)) {
    if (kind === "expert" && !experts) continue;
    const entry = add(byId("legend"), "span");
    add(entry, "i", "", { background });
    entry.append(kind in parts ? `${label} ${decimal(parts[kind])}` : label);
    if (!(kind in parts)) continue;
    const width = `${100 * parts[kind] / Math.max(dram.capacity, dram.total)}%`;
    onHover(add(byId("card"), "div", "", { background, width }), () => [label, `${parts[kind]} bytes of DRAM`]);
  }
  for (const [figure, label] of [
    [times(weights.stored, weights.in_file), "the weights' size in the file"],
    [decimal(Math.max(0, weights.as_bf16 - weights.stored)), "saved against bf16"],
    [decimal(weights.read_per_token), `read for a token, of ${decimal(weights.stored)} of weights`],
    [summary.largest_context, `largest context that fits${summary.largest_context === pool.positions ? " the pool" : ""}`],
    [`${estimate.pessimistic_decode_tokens_per_s?.toFixed(1)} to ${estimate.decode_tokens_per_s?.toFixed(1)} tokens/s`, "estimated decoding"],
    [`${estimate.roofline_tokens_per_s?.toFixed(1)} tokens/s`, "roofline"],
    ...(estimate.first_token_s ? [[`${estimate.first_token_s.toFixed(2)} s`, `estimated, to the first token after ${estimate.prompt_tokens}`]] : []),
  ]) {
    const box = add(byId("figures"), "div");
    add(box, "b", figure);
    add(box, "span", label);
  }
}

function showFacts(title, rows) {
  const section = add(byId("facts"), "section");
  add(section, "h2", title);
  const table = add(section, "table");
  for (const [label, figure] of rows.filter(Boolean)) {
    const row = table.insertRow();
    add(row, "th", label);
    add(row, "td", figure);
  }
}

function showParts() {
  const percent = share => `${Math.round(100 * share)}%`;
  if (experts) showFacts("Experts", [
    ["in a layer", experts.count],
    ["chosen by a token", experts.chosen],
    ["stored", decimal(experts.bytes)],
    ["read for a token", decimal(Math.round(experts.bytes * experts.chosen / experts.count))],
  ]);
  showFacts("KV pool", [
    ["positions", `${pool.positions}, in ${pool.pages} pages`],
    ["size", decimal(pool.bytes)],
    ["slots", `${summary.slots}, at ${decimal(summary.per_slot.total)} each`],
    pool.checkpoints && ["checkpoints", `${pool.checkpoints}, ${decimal(pool.checkpoint_bytes)} in all`],
  ]);
  if (drafts) showFacts("Drafts", [
    [`up to ${drafts.most} a round, from ${drafts.source}`, decimal(drafts.bytes)],
    ...drafts.speeds.map(speed => [`estimated if ${percent(speed.acceptance)} are accepted`, `${speed.tokens_per_s?.toFixed(1)} tokens/s`]),
  ]);
  if (chips > 1) showFacts("Chips", [
    ["count", chips],
    ["DRAM of each", `${decimal(summary.per_chip.total)} of ${decimal(summary.per_chip.capacity)}`],
    ["exchanges, estimated", `${percent(estimate.exchange_share)} of a token's time`],
  ]);
  byId("whose").textContent = chips > 1 ? "Each chip's DRAM" : "DRAM";
}

function describe(map, space, event) {
  const { range, command, address } = map.find(event.offsetX, event.offsetY);
  const now = `command ${command}: ${map.trace.commands[command][0]}`;
  if (!range) return ["free", `${space} at ${hex(address)}`, now];
  const what = [KINDS[range.kind][0], range.encoding, (space === "l1" ? binary : decimal)(range.size)];
  const life = range.trace === null ? "lasts through all traces" : `lives from command ${range.first} to ${range.last}`;
  return [range.name, what.filter(Boolean).join(", "), `${space} at ${hex(range.offset)}, ${range.size} bytes`, life, now];
}

function showMaps() {
  const spaces = new Map(data.spaces.map(([space, numbers]) => [space, decodeRanges(numbers, data.buffers)]));
  const maps = [];
  const addMap = (parent, space, caption, span, limit) => {
    const figure = add(byId(parent), "figure");
    const map = new MemoryMap(add(figure, "canvas"), spaces.get(space) ?? [], span, limit);
    add(figure, "figcaption", caption).title = caption;
    onHover(map.canvas, event => describe(map, space, event));
    maps.push(map);
  };
  const top = Math.max(...summary.banks.flatMap(bank => [bank.capacity, bank.total]));
  summary.banks.filter(bank => bank.chip === 0).forEach((bank, index) =>
    addMap("banks", `dram:${index}`, `bank ${index}: ${decimal(bank.total)}`, [0, top], bank.capacity));
  addMap("l1", "l1", `L1: ${binary(l1.total)}`, [0, Math.max(l1.capacity, l1.total)], l1.capacity);
  for (const [space, where, memory, unit, limit] of [
    ["l1", "L1", l1, binary, l1.capacity],
    ["dram:0", "DRAM (bank 0 shown)", dram, decimal, summary.banks[0].capacity],
  ]) {
    const own = spaces.get(space)?.filter(range => range.kind === "activation") ?? [];
    if (own.length === 0) continue;
    const span = [own[0].offset, own.reduce((end, range) => Math.max(end, range.offset + range.size), 0)];
    const bound = times(memory.activations, memory.activations_lower_bound);
    addMap("l1", space, `activations in ${where}: ${unit(memory.activations)} for all traces, ${bound} the lower bound`, span, limit);
  }

  for (const trace of data.traces) {
    trace.uses = new Map();
    trace.commands.forEach(([, ids], command) => ids.forEach(id => trace.uses.get(id)?.push(command) ?? trace.uses.set(id, [command])));
    add(byId("trace"), "option", `${trace.name}, ${trace.commands.length} commands`);
  }
  const draw = () => maps.forEach(map => map.show(data.traces[byId("trace").selectedIndex]));
  // The trace with the most rows sets the size of the workspace.
  byId("trace").selectedIndex = data.traces.findIndex(trace => trace.rows === summary.rows);
  byId("trace").onchange = window.onresize = draw;
  draw();
}

function showLayers() {
  const parts = layer => [["weight", layer.weights], ["kv_cache", layer.kv_cache], ["state", layer.state]];
  const largest = summary.layers.reduce((most, layer) => Math.max(most, layer.weights + layer.kv_cache + layer.state), 1);
  for (const layer of summary.layers) {
    const column = add(byId("layers"), "div");
    const held = parts(layer).filter(([, bytes]) => bytes > 0);
    held.forEach(([kind, bytes]) => add(column, "div", "", { background: KINDS[kind][1], height: `${100 * bytes / largest}%` }));
    onHover(column, () => [layer.name, ...held.map(([kind, bytes]) => `${KINDS[kind][0]}: ${decimal(bytes)}`)]);
  }
}

function showTable(id, heads, rows) {
  byId(id).parentElement.hidden = rows.length === 0;
  [heads, ...rows].forEach((cells, index) => {
    const row = byId(id).insertRow();
    cells.forEach(cell => add(row, index === 0 ? "th" : "td", cell));
  });
}

function showTables() {
  showTable("types", ["type", "tensors", "stored", "against the file", "as bf16"], weights.types.map(each =>
    [each.type, each.tensors, decimal(each.stored), times(each.stored, each.in_file), decimal(each.as_bf16)]));
  const planes = new Map();
  for (const { type, reason } of summary.planes) {
    const key = JSON.stringify([type, reason]);
    planes.set(key, [type, (planes.get(key)?.[1] ?? 0) + 1, reason]);
  }
  showTable("planes", ["type", "planes", "reason"], [...planes.values()].sort());
  showTable("skipped", ["tensor", "size", "reason"], summary.skipped.map(each => [each.name, decimal(each.bytes), each.reason]));
}

showSummary();
showParts();
showLayers();
showTables();
showMaps();
