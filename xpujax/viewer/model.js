// The report, what follows from it, and the one selection that all panes share.

const report = JSON.parse(document.getElementById("data").textContent);
const { kernels, programs, places, files } = report;

const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
const largest = (items, size) => items.reduce((best, x) => (size(x) > size(best) ? x : best), items[0]);
const baseName = (path) => path.split(/[\\/]/).pop();
const lineName = (line) =>
  places[line] ? `${baseName(files[places[line][0]].path)}:${places[line][1]}` : "";

// Each bound belongs to a family, which has a colour of the same name.
const FAMILIES = ["matrix", "vector", "memory", "latency", "launch"];
const familyOf = (bound) => FAMILIES.find((family) => bound.includes(family)) ?? "memory";

// A kernel's time counts toward the line of its main op, and toward the lines that called that one.
const lineKernels = places.map(() => []);
const lineSeconds = places.map(() => 0);
kernels.forEach((kernel, number) => {
  kernel.number = number;
  for (const line of [...kernel.lines, ...kernel.callers]) lineKernels[line].push(number);
  for (const line of kernel.stack) lineSeconds[line] += kernel.seconds;
});

const spans = [];
for (const [seconds, lane, what, program, step, line] of report.spans) {
  const start = spans.at(-1)?.end ?? 0;
  const kernel = typeof what === "number" ? kernels[what] : null;
  spans.push({ start, end: start + seconds, lane, kernel, name: kernel?.name ?? what, program, step, line });
}

// The bytes alive at each step of each program.
for (const program of programs) {
  const levels = [false, true].map(() => new Float64Array(program.steps + 2));
  levels[0][0] = program.others;
  for (const { bytes, l3, live } of program.buffers) {
    levels[+l3][live?.[0] ?? 0] += bytes;
    if (live) levels[+l3][live[1] + 1] -= bytes;
  }
  for (const level of levels) for (let step = 1; step < level.length; step++) level[step] += level[step - 1];
  [program.global, program.l3] = levels;
}
const bytesAt = ({ program, step }) => programs[program].global[step] + programs[program].l3[step];
const peakSpan = largest(spans, bytesAt);

// `lines` are those of the selected kernels, or else the one line that selected them, which is `line`.
const selection = { kernels: new Set(), lines: new Set(), line: null };
const selectionListeners = [];

// The pane that made a selection is told so, and stays where it is.
function select(numbers, lines, line, pane) {
  Object.assign(selection, { kernels: new Set(numbers), lines: new Set(lines), line });
  for (const listener of selectionListeners) listener(pane);
}
const selectLine = (line, pane) => select(lineKernels[line], [line], line, pane);
const selectKernels = (numbers, pane) =>
  select(
    numbers,
    numbers.flatMap((k) => kernels[k].lines),
    null,
    pane,
  );
const selectedKernels = () => [...selection.kernels].map((number) => kernels[number]);

async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}
