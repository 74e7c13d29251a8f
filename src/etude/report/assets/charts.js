// Charts, drawn by plotly.js when they first come near the screen.

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function seriesColour(index) {
  const colours = themed("series").split(" ");
  return colours[index % colours.length];
}

/** plotly.js reads a few HTML tags in labels. */
const plotlyText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// It is loaded last, so that the answer does not wait for it.
const plotlyLoaded = new Promise((resolve) => addEventListener("load", resolve));
const undrawn = new WeakMap();
const drawWhenNear = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      drawWhenNear.unobserve(target);
      plotlyLoaded.then(() => setTimeout(() => target.isConnected && undrawn.get(target)()));
    }
  },
  { rootMargin: "200px" },
);

/** Replaces a part of the page, and frees the charts that it held. */
function redraw(node, ...children) {
  for (const plot of node.querySelectorAll(".plot")) {
    drawWhenNear.unobserve(plot);
    window.Plotly?.purge(plot);
  }
  return fill(node, children);
}

/** A centred moving average, so that it does not lag. */
function smoothed(values, reach) {
  return values.map((value, place) => {
    const near = values.slice(Math.max(0, place - reach), place + reach + 1).filter((other) => other != null);
    return value == null ? null : sum(near) / near.length;
  });
}

function lineTraces({ name, colour, steps, values, low, high }, lines, smoothing) {
  const reach = low ? 0 : Math.round((smoothing * steps.length) / 10);
  const line = (y, rest) => ({ x: steps, y, mode: "lines", connectgaps: true, hoverinfo: "skip", ...rest });
  const traces = [];
  if (low && lines <= 4) {
    traces.push(
      line(low, { line: { width: 0 } }),
      line(high, { line: { width: 0 }, fill: "tonexty", fillcolor: `${colour}22` }),
    );
  }
  if (reach && lines <= 4) traces.push(line(values, { line: { color: colour, width: 1 }, opacity: 0.28 }));
  const mode = values.filter((value) => value != null).length <= (low ? 30 : 3) ? "lines+markers" : "lines";
  const style = { mode, line: { color: colour, width: 2 }, marker: { size: 6 }, cliponaxis: false };
  return [...traces, line(smoothed(values, reach), { name: plotlyText(name), hoverinfo: "x+y+name", ...style })];
}

/** The series in pieces, cut where its scoring changed, so that no line or average runs across such a change. */
function periods(series) {
  const cuts = (series.changes ?? []).filter((change) => change.affects_scores).map(({ step }) => step);
  // The held-out problems are evaluated again at the step of a change.
  const period = (at) => cuts.filter((cut) => (series.low ? cut <= series.steps[at] : cut < series.steps[at])).length;
  const columns = ["steps", "values", "low", "high"].filter((key) => series[key]);
  return [...Map.groupBy(series.steps.keys(), period).values()].map((places) => ({
    ...series,
    ...Object.fromEntries(columns.map((key) => [key, places.map((at) => series[key][at])])),
  }));
}

function areaTrace({ name, colour, steps, values }, isShare, smoothing) {
  const y = smoothed(
    values.map((value) => value ?? 0),
    Math.round((smoothing * steps.length) / 10),
  );
  const style = {
    mode: steps.length > 1 ? "lines" : "markers",
    line: { color: colour, width: 1 },
    fillcolor: `${colour}99`,
  };
  return { x: steps, y, name: plotlyText(name), stackgroup: "all", groupnorm: isShare ? "fraction" : "", ...style };
}

/** A dotted line where a run was changed, which is stronger if scores cannot be compared across it. */
function changeLine({ step, affects_scores: affectsScores }) {
  const line = { color: themed(affectsScores ? "warn" : "faint"), width: 1.5, dash: "dot" };
  return { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line };
}

function chartLayout(series, { isShare, isStacked }) {
  const axis = { gridcolor: themed("grid"), zeroline: false, automargin: true, ticklabelstandoff: 5 };
  const top = largest(series.flatMap(({ values, high }) => high ?? values));
  const span = largest(series.map(({ steps }) => steps.at(-1) - steps[0]));
  const shares = {
    tickformat: "~%",
    hoverformat: ".1%",
    range: [0, isStacked || top > 0.5 || !top ? 1.02 : 1.15 * top],
  };
  const figures = {
    hoverformat: ".4~g",
    exponentformat: "e",
    minexponent: 5,
    rangemode: series.some(({ values }) => values.some(Boolean)) ? "tozero" : "nonnegative",
  };
  return {
    margin: { l: 44, r: 10, t: 10, b: 26 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: themed("faint") },
    showlegend: false,
    shapes: unique(series.flatMap(({ changes = [] }) => changes)).map(changeLine),
    hovermode: "x unified",
    hoverlabel: {
      bgcolor: themed("card"),
      bordercolor: themed("line"),
      font: { color: themed("ink") },
      namelength: 40,
    },
    xaxis: {
      ...axis,
      ...(span < 6 ? { dtick: 1 } : { nticks: 7 }),
      showgrid: false,
      linecolor: themed("line"),
      tickformat: ",d",
      spikecolor: themed("faint"),
      spikethickness: -1,
      unifiedhovertitle: { text: "step %{x}" },
    },
    yaxis: { ...axis, nticks: 6, fixedrange: true, ...(isShare ? shares : figures) },
  };
}

/** Each of `series` has a name, a colour, steps and values, and may have `changes` and a band, `low` to `high`. */
function chart(title, series, { note, latest, smoothing = 0, hasLegend = series.length > 1, ...options } = {}) {
  const plot = element(".plot", { role: "img", ariaLabel: `${title}, by step` });
  undrawn.set(plot, () => {
    const traces = series.flatMap((one) =>
      options.isStacked
        ? areaTrace(one, options.isShare, smoothing)
        : periods(one).flatMap((part) => lineTraces(part, series.length, smoothing)),
    );
    Plotly.newPlot(plot, traces, chartLayout(series, options), { displayModeBar: false, responsive: true });
  });
  drawWhenNear.observe(plot);
  const heading = element(
    ".row",
    element("h3", title),
    latest && element("span.latest.push", { title: "At the last step" }, latest),
  );
  return element(
    "figure.card",
    element("figcaption", heading, note && element("p.small", note)),
    plot,
    hasLegend && legend(series),
  );
}

function legend(series) {
  return element(
    ".legend.row",
    series.map(({ name, colour, aside }) => element("span", swatch(colour), name, aside && ` ${aside}`)),
  );
}
