// The kernel table, and beside it the reasons, the buffers and the notes.

const placeCell = (line) => span("place", element("bdi", "", lineName(line)));

class KernelPane {
  constructor() {
    const slowest = largest(kernels, (kernel) => kernel.seconds)?.seconds;
    const figure = (title, width, key, format) => ({
      title,
      width,
      key,
      figure: true,
      cell: (k) => format(key(k), k),
    });
    const columns = [
      {
        ...figure(
          "#",
          "34px",
          (k) => k.number,
          (number) => span("faint", number),
        ),
        rising: true,
      },
      { title: "kernel", width: "minmax(130px, 3fr)", key: (k) => k.name, cell: (k) => span("name", k.name) },
      {
        title: "line",
        width: "minmax(70px, 1.6fr)",
        key: (k) => lineName(k.stack[0]),
        cell: (k) => placeCell(k.stack[0]),
      },
      figure(
        "runs",
        "40px",
        (k) => k.launches,
        (count) => count.toLocaleString("en"),
      ),
      figure("time", "58px", (k) => k.seconds, formatSeconds),
      figure(
        "share",
        "56px",
        (k) => k.seconds,
        (seconds, k) =>
          meter("", seconds / slowest, formatShare(seconds / report.seconds), familyOf(k.bound)),
      ),
      figure("global", "60px", (k) => k.bytes.global, formatBytes),
      figure("L3", "60px", (k) => k.bytes.l3, formatBytes),
      figure("FLOP", "52px", (k) => k.flops, formatCount),
      {
        title: "bound by",
        width: "112px",
        key: (k) => k.bound,
        cell: (k) => swatch(familyOf(k.bound), k.bound),
      },
    ];
    this.table = new Table(byId("kernels"), columns, "time", (row, kernel) => {
      row.dataset.kernel = kernel.name;
      row.classList.toggle("selected", selection.kernels.has(kernel.number));
      row.onclick = () => selectKernels([kernel.number], this);
    });
    byId("filter").oninput = byId("only-selected").onchange = () => this.filter();
    byId("kernels").onkeydown = (event) => this.move(event);
    selectionListeners.push((pane) => this.follow(pane));
    this.filter();
  }

  filter() {
    const words = byId("filter").value.toLowerCase().split(/\s+/);
    const narrows = byId("only-selected").checked && selection.kernels.size;
    const passes = (kernel) => {
      const about = [kernel.name, kernel.bound, kernel.engine, programs[kernel.program].name];
      const text = [...about, ...kernel.lines.map(lineName)].join(" ").toLowerCase();
      return words.every((word) => text.includes(word));
    };
    this.table.show((narrows ? selectedKernels() : kernels).filter(passes));
  }

  firstSelected() {
    return this.table.items.findIndex((kernel) => selection.kernels.has(kernel.number));
  }

  move(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const index = this.firstSelected() + step;
    if (!this.table.items[index]) return;
    event.preventDefault();
    selectKernels([this.table.items[index].number], this);
    this.table.list.reveal(index);
  }

  follow(pane) {
    const seconds = sum(selectedKernels(), (kernel) => kernel.seconds);
    const summary = `${formatSeconds(seconds)}, ${formatShare(seconds / report.seconds)} of the time`;
    byId("selection").textContent = seconds
      ? `${counted(selection.kernels.size, "kernel")} selected: ${summary}`
      : "";
    if (pane !== this && byId("only-selected").checked) this.filter();
    if (pane !== this && this.firstSelected() >= 0) this.table.list.reveal(this.firstSelected());
    else this.table.list.draw();
  }
}

const DETAIL_TABS = { Why: "why", Buffers: "buffers", Notes: "notes" };
const LIMITS_SHOWN = 4;
const paragraph = (...children) => element("p", "", ...children);
const lineLink = (line) => clickable(element("a", "", lineName(line)), () => selectLine(line));
const facts = (pairs) =>
  element(
    "div",
    "facts",
    pairs.flatMap(([name, body]) => [span("", name), element("div", "", body)]),
  );

class DetailPane {
  constructor() {
    const columns = [
      { title: "buffer", width: "58px", key: (b) => b.name, cell: (b) => span("name", b.name) },
      { title: "type", width: "minmax(70px, 1.3fr)", key: (b) => b.type, cell: (b) => span("name", b.type) },
      { title: "size", width: "62px", key: (b) => b.bytes, figure: true, cell: (b) => formatBytes(b.bytes) },
      {
        title: "in",
        width: "56px",
        key: (b) => `${b.l3}`,
        cell: (b) => (b.l3 ? swatch("l3", "L3") : swatch("global", "global")),
      },
      { title: "role", width: "66px", key: (b) => b.role },
      {
        title: "made at",
        width: "minmax(60px, 1fr)",
        key: (b) => lineName(b.line),
        cell: (b) => placeCell(b.line),
      },
    ];
    this.buffers = new Table(byId("buffers"), columns, "size", (row, buffer) => {
      row.onclick = () => buffer.line >= 0 && selectLine(buffer.line, this);
    });
    this.drawNotes();
    if (peakSpan) this.showBuffers(peakSpan);
    this.open("Why");
    selectionListeners.push((pane) => this.follow(pane));
    this.follow();
  }

  open(tab) {
    drawTabs(byId("detail-tabs"), Object.keys(DETAIL_TABS), tab, (name) => this.open(name));
    for (const [name, id] of Object.entries(DETAIL_TABS)) byId(id).hidden = name !== tab;
    byId("buffers-when").hidden = tab !== "Buffers";
    this.buffers.list.draw();
  }

  showBuffers(at) {
    const { buffers, others } = programs[at.program];
    const alive = buffers.filter(({ live }) => !live || (live[0] <= at.step && at.step <= live[1]));
    if (others) alive.push({ name: "", type: "other arrays", bytes: others, role: "", l3: false, line: -1 });
    this.buffers.show(alive);
    const when = `${at === peakSpan ? "at the peak, " : ""}in ${at.name}`;
    byId("buffers-when").textContent = `${formatBytes(bytesAt(at))} alive ${when}`;
    this.open("Buffers");
  }

  follow() {
    const slowest = largest(selectedKernels(), (kernel) => kernel.seconds);
    const nothing =
      selection.line === null ? "Select a kernel or a line." : "No kernel comes from this line.";
    byId("why").replaceChildren(...(slowest ? this.explain(slowest) : [element("p", "faint", nothing)]));
  }

  explain(kernel) {
    const byTopic = new Map();
    for (const [topic, text] of kernel.reasons)
      byTopic.set(topic, [...(byTopic.get(topic) ?? []), paragraph(text)]);
    const limits = Object.entries(kernel.limits)
      .filter(([, seconds]) => seconds)
      .sort((a, b) => b[1] - a[1]);
    const bars = limits
      .slice(0, LIMITS_SHOWN)
      .flatMap(([name, seconds]) => [
        span("", name),
        meter("", seconds / limits[0][1], formatSeconds(seconds / kernel.launches), familyOf(name)),
      ]);
    byTopic.set("bound", element("div", "limits", bars));
    const operands = (written) => {
      const listed = kernel.operands.filter(([isWritten]) => isWritten === written);
      return span("name", highlighted(listed.map(([, name, type]) => `${name}: ${type}`).join(", ")));
    };
    const workers = counted(kernel.workers, kernel.engine === "matrix" ? "matrix unit" : "core");
    const among = selection.kernels.size > 1 ? `; the slowest of ${selection.kernels.size}` : "";
    const rows = [
      ["lines", kernel.lines.map(lineLink)],
      ...byTopic,
      ["reads", operands(false)],
      ["writes", operands(true)],
    ];
    if (kernel.stack.length > 1) rows.push(["callers", kernel.stack.slice(1).map(lineLink)]);
    return [
      element("h3", "", kernel.name),
      span("faint", `${formatSeconds(kernel.seconds / kernel.launches)} on ${workers}${among}`),
      facts(rows),
    ];
  }

  drawNotes() {
    const hostSteps = report.hostSteps.map(({ name, source, fallback, calls, bytes, seconds }) => {
      const amounts = `${counted(calls, "call")}, ${formatBytes(bytes)} moved in ${formatSeconds(seconds)}`;
      return paragraph(
        `${name} at ${baseName(source)} (${fallback ? "no chip kernel" : "a callback"}): ${amounts}`,
      );
    });
    const orNone = (items) => (items.length ? items : "none");
    byId("notes").append(
      facts([
        [
          "times",
          "All are estimates from a model of the chip, not measurements. The timeline shows one run of each program.",
        ],
        ["assumed", orNone(report.assumptions.map((text) => paragraph(text)))],
        ["host steps", orNone(hostSteps)],
      ]),
    );
  }
}
