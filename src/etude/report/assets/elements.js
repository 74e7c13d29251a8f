// Elements, figures and tables. Data enters the page only as text nodes, never as markup.

/** `element("p.small", {title}, ...children)`. Children may be nested lists, and empty ones are dropped. */
function element(selector, ...contents) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes.filter(Boolean));
  if (contents[0]?.constructor === Object) {
    const { style = {}, ...properties } = contents.shift();
    for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
    Object.assign(node, properties);
  }
  return fill(node, contents);
}

function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

function section(id, title, controls, ...body) {
  const heading = title && element(".row", element("h2", title), element(".row.push", controls));
  return element("section", { id }, heading, body);
}

const button = (label, onclick, kind = "") => element(`button.${kind}`, { onclick }, label);
const badge = (tone, text) => element(`span.badge.${tone}`, text);
const swatch = (colour) => element("span.swatch", { style: { background: colour } });

/** `options` are [value, label] pairs, and a value can be anything. */
function menu(name, options, current, choose) {
  const items = options.map(([value, label]) => element("option", { selected: value === current }, label));
  return element(
    "select",
    { ariaLabel: name, onchange: ({ target }) => choose(options[target.selectedIndex][0]) },
    items,
  );
}

const unique = (values) => [...new Set(values)];
const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) => values.reduce((most, value) => Math.max(most, value), -Infinity);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
// Halves go to even, as they do in the sentences that Python writes.
const TENTHS = new Intl.NumberFormat("en", {
  minimumFractionDigits: 1,
  maximumFractionDigits: 1,
  roundingMode: "halfEven",
});
const percent = (share) => (share == null ? "–" : `${TENTHS.format(100 * share)}%`);
const signed = (text) =>
  Number(text) > 0 ? `+${text}` : Number(text) ? text.replace("-", "−") : text.replace("-", "");
const points = (share) => signed(TENTHS.format(100 * share));

function figure(value) {
  if (value == null) return "–";
  if (value && Math.abs(value) < 1e-3) return value.toExponential(1).replace(/^-/, "−");
  const digits = Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 };
  return value.toLocaleString("en", digits).replace("-", "−");
}

function duration(seconds) {
  if (seconds < 120) return `${figure(seconds)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** A point and its interval, on an axis from `least` to `most` that has a tick at 0. */
function intervalBar(value, low, high, least, most, tone = "") {
  const at = (place) => `${(100 * (place - least)) / (most - least)}%`;
  return element(
    `.interval.${tone}`,
    element(".axis", { style: { left: at(0) } }),
    element(".span", { style: { left: at(low), width: at(least + high - low) } }),
    element(".point", { style: { left: at(value) } }),
  );
}

/**
 * A table, and a button that exports it. A column has a `title`, and a `value` to export, a `show` to display, or both.
 * Columns with no value in any row are left out.
 */
function table(name, rows, allColumns, rowClass = () => "") {
  const columns = allColumns.filter(({ value }) => !value || rows.some((row) => (value(row) ?? "") !== ""));
  const shown = columns.filter((column) => column.show !== false);
  const kind = (column) => (column.isNumber ? "number" : "");
  const cell = (row, column) =>
    element(`td.${kind(column)}.${column.tone?.(row) ?? ""}`, (column.show ?? column.value)(row));
  const head = element(
    "thead",
    element(
      "tr",
      shown.map((column) => element(`th.${kind(column)}`, column.title)),
    ),
  );
  const body = element(
    "tbody",
    rows.map((row) =>
      element(
        `tr.${rowClass(row)}`,
        shown.map((column) => cell(row, column)),
      ),
    ),
  );
  const exported = columns.filter((column) => column.value);
  const lines = () => [
    exported.map(({ title }) => title),
    ...rows.map((row) => exported.map(({ value }) => value(row))),
  ];
  return [element(".card.scroll", element("table", head, body)), exportButton(name, lines)];
}

/** A spreadsheet takes text that begins with one of these signs for a formula, even inside quotes. */
function csvCell(value) {
  if (value == null || typeof value !== "string") return String(value ?? "");
  const text = /^(\s*[=+\-@＝＋－＠]|[\t\r\n])/.test(value) ? `'${value}` : value;
  return `"${text.replaceAll('"', '""')}"`;
}

function exportButton(name, lines) {
  return button("Export CSV", () => {
    const text = lines().map((line) => `${line.map(csvCell).join(",")}\r\n`);
    const href = URL.createObjectURL(new Blob(["\ufeff", ...text], { type: "text/csv" }));
    element("a", { href, download: `${name}.csv` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
}
