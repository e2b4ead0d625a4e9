// Parts that know nothing of reports. Text only ever enters the page as text nodes.

const ROW = 20; // pixels, as --row in the style sheet
const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  for (const child of children.flat()) made.append(child);
  return made;
}
const span = (className, ...children) => element("span", className, ...children);

function styled(made, properties) {
  for (const [name, value] of Object.entries(properties)) made.style.setProperty(`--${name}`, value);
  return made;
}
const meter = (className, share, text, color = "accent") =>
  styled(span(`meter ${className}`, text), { share: `${100 * share}%`, color: `var(--${color})` });
const swatch = (color, text) => styled(span("swatch", text), { color: `var(--${color})` });
const clickable = (made, onclick) => Object.assign(made, { onclick });

function scaled(amount, base, units) {
  const power = Math.max(
    0,
    Math.min(Math.floor(Math.log(amount * 1.0005) / Math.log(base)), units.length - 1),
  );
  return `${Number((amount / base ** power).toPrecision(power ? 3 : 4))} ${units[power]}`;
}
const formatSeconds = (seconds) =>
  seconds ? scaled(Number((seconds * 1e9).toPrecision(3)), 1000, ["ns", "µs", "ms", "s"]) : "0";
const formatBytes = (bytes) => (bytes ? scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]) : "0");
const formatCount = (count) => scaled(count, 1000, ["", "k", "M", "G", "T", "P"]);
const formatShare = (share) => `${(100 * share || 0).toFixed(1)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// A list of any length that holds only the rows in sight.
class List {
  constructor(box, makeRow, head = null) {
    Object.assign(this, { box, makeRow, count: 0, rows: element("div", "rows"), headHeight: head ? ROW : 0 });
    box.append(...(head ? [head] : []), this.rows);
    box.addEventListener("scroll", () => this.fill());
    new ResizeObserver(() => this.fill()).observe(box.parentElement);
  }

  draw(count = this.count) {
    if (count !== this.count) this.rows.style.minWidth = "";
    this.count = count;
    this.rows.style.height = `${count * ROW}px`;
    this.fill(true);
  }

  // Rows that stay in sight are kept, and with them any text that is selected there.
  fill(afresh = false) {
    const { box, rows, count } = this;
    const inSight = Math.ceil(box.clientHeight / ROW);
    const first = Math.max(0, Math.min(Math.floor(box.scrollTop / ROW), count - inSight) - 4);
    const wanted = Array.from({ length: Math.min(count - first, inSight + 8) }, (_, k) => first + k);
    if (box.scrollLeft) rows.style.minWidth = `${box.scrollLeft + box.clientWidth}px`; // long rows may leave
    for (const row of [...rows.children]) if (afresh || !wanted.includes(row.index)) row.remove();
    const [start, end] = [rows.firstChild?.index ?? 0, rows.lastChild?.index ?? -1];
    const make = (index) => Object.assign(this.makeRow(index), { index });
    rows.prepend(...wanted.filter((index) => index < start).map(make));
    rows.append(...wanted.filter((index) => index > end).map(make));
    rows.style.paddingTop = `${first * ROW}px`;
  }

  // Scrolls no further than is needed, unless the row is far off or starts a block; then it comes near the top.
  reveal(index, startsBlock = false) {
    const room = this.box.clientHeight - this.headHeight - ROW;
    const offset = index * ROW - this.box.scrollTop;
    const isFar = offset < -ROW || offset > (startsBlock ? room / 2 : room + ROW);
    if (isFar) this.box.scrollTop = (index - Math.floor(room / 4 / ROW)) * ROW;
    else this.box.scrollTop += Math.min(offset, 0) + Math.max(offset - room, 0);
    this.draw();
  }
}

// Each column has a `title`, a `width`, a `key` to sort by and a `cell`. Figures sort largest first.
class Table {
  constructor(box, columns, sortedBy, decorate) {
    Object.assign(this, { columns, items: [] });
    this.buttons = columns.map((column) =>
      clickable(element("button", column.figure ? "figure" : ""), () => this.sort(column)),
    );
    styled(box, { columns: columns.map((column) => column.width).join(" ") });
    const makeRow = (index) => {
      const item = this.items[index];
      const row = element(
        "div",
        "row linked",
        columns.map((column) => Table.cell(column, item)),
      );
      decorate(row, item);
      return row;
    };
    this.list = new List(box, makeRow, element("div", "row head", this.buttons));
    this.sort(columns.find((column) => column.title === sortedBy));
  }

  static cell(column, item) {
    const content = (column.cell ?? column.key)(item);
    const cell = content instanceof Node ? content : span("", content);
    cell.classList.toggle("figure", Boolean(column.figure));
    cell.title = cell.textContent;
    return cell;
  }

  sort(column) {
    this.direction = column === this.column ? -this.direction : column.figure && !column.rising ? -1 : 1;
    this.column = column;
    this.columns.forEach((each, k) => {
      this.buttons[k].textContent = each.title + (each !== column ? "" : this.direction < 0 ? " ↓" : " ↑");
      this.buttons[k].classList.toggle("sorted", each === column);
    });
    this.list.box.scrollTop = 0;
    this.show(this.items);
  }

  show(items) {
    const { key, figure } = this.column;
    const compare = figure ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
    this.items = [...items].sort((a, b) => this.direction * compare(key(a), key(b)));
    this.list.draw(items.length);
  }
}

function drawTabs(bar, names, current, choose) {
  bar.replaceChildren(
    ...names.map((name) =>
      clickable(element("button", name === current ? "current" : "", name), () => choose(name)),
    ),
  );
}

function showTooltip(event, text) {
  const tip = Object.assign(byId("tooltip"), { hidden: !text, textContent: text ?? "" });
  tip.style.left = "0";
  tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 8)}px`;
  tip.style.top = `${event.clientY + 16}px`;
}

// Calls `move` with each step of a drag that starts with `event`.
function drag(event, move) {
  const target = event.currentTarget;
  let { clientX, clientY } = event;
  const step = (next) => {
    move(next.clientX - clientX, next.clientY - clientY);
    ({ clientX, clientY } = next);
  };
  target.setPointerCapture(event.pointerId);
  target.addEventListener("pointermove", step);
  target.addEventListener("lostpointercapture", () => target.removeEventListener("pointermove", step), {
    once: true,
  });
}

function makeResizable(divider) {
  divider.onpointerdown = (event) => {
    event.preventDefault();
    const across = divider.parentElement.classList.contains("band");
    const pair = [divider.previousElementSibling, divider.nextElementSibling];
    drag(event, (dx, dy) => {
      const sizes = pair.map((pane) => (across ? pane.offsetWidth : pane.offsetHeight));
      const weight = pair.reduce((total, pane) => total + Number(getComputedStyle(pane).flexGrow), 0);
      const share = Math.min(Math.max((sizes[0] + (across ? dx : dy)) / (sizes[0] + sizes[1]), 0.08), 0.92);
      pair[0].style.flexGrow = weight * share;
      pair[1].style.flexGrow = weight * (1 - share);
    });
  };
}
