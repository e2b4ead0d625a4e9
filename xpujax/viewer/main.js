// The header, and starting the panes.

function drawHeader(details) {
  const seconds = programs.map(() => 0);
  for (const kernel of kernels) seconds[kernel.program] += kernel.seconds;
  const chief = largest([...programs.keys()], (number) => seconds[number]);
  const name =
    (programs[chief]?.name ?? "Nothing") + (programs.length > 1 ? ` and ${programs.length - 1} more` : "");
  document.title = `${name} on ${report.chip}`;
  byId("title").append(name, element("small", "", ` on ${report.chip}`));

  const total = (title, figure, remark = "", className = "") =>
    element(
      "div",
      "",
      element("dt", "", title),
      element("dd", className, figure, element("small", "", remark)),
    );
  const capacity = ` of ${formatBytes(report.capacity_bytes)}${report.fits ? "" : ": does not fit"}`;
  const memory = total(
    "Peak global memory",
    formatBytes(report.peak_bytes),
    capacity,
    report.fits ? "" : "bad",
  );
  memory.style.cursor = "pointer";
  byId("totals").append(
    total("Estimated time", formatSeconds(report.seconds)),
    total("Launches", report.launches.toLocaleString("en"), ` of ${counted(kernels.length, "kernel")}`),
    total(
      "Work",
      `${formatCount(report.flops)}FLOP`,
      report.seconds ? ` at ${formatCount(report.flops / report.seconds)}FLOP/s` : "",
    ),
    clickable(memory, () => peakSpan && details.showBuffers(peakSpan)),
    total("Peak L3", formatBytes(report.peak_l3_bytes)),
  );
  if (report.hostSteps.length) {
    byId("totals").append(
      clickable(total("Host steps", report.hostSteps.length), () => details.open("Notes")),
    );
  }
}

function drawLegend() {
  const entries = FAMILIES.map((family) => {
    const members = kernels.filter((kernel) => familyOf(kernel.bound) === family);
    const share = Math.round((100 * sum(members, (kernel) => kernel.seconds)) / report.seconds);
    const entry = Object.assign(swatch(family, `${family} ${share}%`), { hidden: !members.length });
    entry.style.cursor = "pointer";
    return clickable(entry, () => selectKernels(members.map((kernel) => kernel.number)));
  });
  if (programs.some(({ runs }) => runs > 1)) byId("timeline-title").append(" of one run each");
  if (kernels.length) byId("legend").append("bound by", ...entries);
}

async function saveTrace() {
  const href = URL.createObjectURL(new Blob([await unpack(report.trace)], { type: "application/json" }));
  Object.assign(element("a"), { href, download: "trace.json" }).click();
  URL.revokeObjectURL(href);
}

new SourcePane();
new KernelPane();
const irPane = new IrPane();
const detailPane = new DetailPane();
new Timeline(detailPane);
new Roofline();
drawHeader(detailPane);
drawLegend();
document.querySelectorAll(".divider").forEach(makeResizable);
byId("save-trace").onclick = saveTrace;
addEventListener("keydown", (event) => event.key === "Escape" && selectKernels([]));

// The page opens on what most needs looking at.
if (kernels.length) selectKernels([largest(kernels, (kernel) => kernel.seconds).number]);
if (!report.fits && peakSpan) detailPane.showBuffers(peakSpan);
if (programs.length) irPane.open({});
