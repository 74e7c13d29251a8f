// The sections of charts: every logged figure, the domains, and what each step was made of.

/** In the order shown: [title, note, whether it is a share]. Any other figure follows under its own key. */
const FIGURES = new Map([
  ["pass_rate", ["Pass rate", "Training rollouts that were right", true]],
  ["reward", ["Reward", "With partial credit and penalties"]],
  ["broken", ["Broken verdicts", "Rollouts left out, for a crash or a verifier's error", true]],
  ["no_signal", ["No signal", "Groups that gave no gradient", true]],
  ["entropy", ["Entropy", "Mean surprise at the sampled tokens, in nats"]],
  ["length", ["Length", "Tokens in a rollout"]],
  ["truncated", ["Truncated", "Rollouts cut off before they ended", true]],
  ["grad_norm", ["Gradient norm", "Before clipping"]],
  ["sampler_gap", ["Sampler gap", "Between the sampler's and the trainer's log-probs"]],
  ["loss", ["Loss", "Near 0 is normal for on-policy RL"]],
  ["kl", ["KL", "From the reference"]],
  ["clip_fraction", ["Clipped", "Tokens whose ratio was clipped", true]],
  ["is_oob_ratio", ["Weights out of band", "Of the importance correction", true]],
  ["turns", ["Turns", "In an episode"]],
  ["passes", ["Passes", "Forward passes that a rollout took"]],
  ["block_size", ["Block size", "The mean over rollouts"]],
  ["block_count", ["Blocks", "In a rollout"]],
  ["lag", ["Lag", "Steps between sampling and training"]],
  ["tokens", ["Tokens", "In a step"]],
  ["lr", ["Learning rate", "Of AdamW"]],
  ["tokens_per_second", ["Tokens a second", "Over the whole step"]],
]);
/** What etude logs for each domain. */
const OF_A_DOMAIN = ["pass_rate", "reward", "broken", "turns", "block_size"];
const FIRST_CHARTS = 9;
const MOST_LINES = 10;

const isReward = (key) => key.startsWith("rewards/");

/** The series of a logged figure, with the share of its domain's rollouts, or of all, that it leaves out. */
function curveOf(run, key, style) {
  const { steps, figures } = run.curves;
  const broken = figures[`${domainOf(run, key)}/broken`] ?? figures.broken ?? [];
  return { ...style, steps, values: figures[key], broken, changes: run.changes };
}

function describeFigure(key) {
  if (isReward(key)) return [`Reward: ${key.slice("rewards/".length)}`, "Before weighting"];
  const words = key.replace("/", ": ").replaceAll("_", " ");
  return FIGURES.get(key) ?? [words.charAt(0).toUpperCase() + words.slice(1), `Logged as ${key}`];
}

const domainOf = (run, key) =>
  run.domains.find((domain) => key.startsWith(`${domain}/`) && !key.includes("/", domain.length + 1));

/** A figure's key without its domain. A verifier's metric is kept apart from a figure of etude's of the same name. */
function withinDomain(run, key, domain) {
  const name = key.slice(domain.length + 1);
  const isTaken = (own) => !OF_A_DOMAIN.includes(own) && (FIGURES.has(own) || Object.hasOwn(run.curves.figures, own));
  return isTaken(name.replace(/(_metric)+$/, "")) ? `${name}_metric` : name;
}

/** The keys of `lines` that deserve a chart. Pass rates and rewards always do; a figure that never moved comes last. */
function worthDrawing(lines) {
  const valuesOf = (key) =>
    lines
      .get(key)
      ?.flatMap(({ values }) => values)
      .filter((value) => value != null) ?? [];
  const rewards = [...lines.keys()].filter(isReward);
  const equals = (key, other) => String(valuesOf(key)) === String(valuesOf(other));
  const isRepeat = (key) =>
    key === "reward" ? equals(key, "pass_rate") : isReward(key) && rewards.length === 1 && equals(key, "reward");
  const leading = ["pass_rate", "reward", ...rewards];
  const moves = (key) =>
    leading.includes(key) || unique(valuesOf(key)).length > 1 || (key === "broken" && valuesOf(key).some(Boolean));
  const keys = unique([...leading, ...FIGURES.keys(), ...lines.keys()]).filter(
    (key) => lines.has(key) && !isRepeat(key),
  );
  return [...keys.filter(moves), ...keys.filter((key) => !moves(key) && valuesOf(key).some(Boolean))];
}

function figureChart(key, series, view, options = {}) {
  const [title, note, isShare] = describeFigure(key);
  const last = series[0].values.findLast((value) => value != null);
  const latest = series.length === 1 && (isShare ? percent : figure)(last);
  const notes = [note, (["pass_rate", "reward"].includes(key) || isReward(key)) && leftOut(series)];
  return chart(title, series, { note: notes, isShare, latest, smoothing: view.smoothing, ...options });
}

/** A line for each run. A run with one domain has that domain's own figures here too. */
function overallCharts(runs, view) {
  const named = (run, key) => {
    const domain = domainOf(run, key);
    if (view.domain) return domain === view.domain && withinDomain(run, key, domain);
    return domain ? run.domains.length === 1 && withinDomain(run, key, domain) : !(key in run.curves.seconds) && key;
  };
  const lines = new Map();
  for (const run of runs) {
    const own = new Map(Object.keys(run.curves.figures).map((logged) => [named(run, logged), logged]));
    for (const [key, logged] of own) {
      const line = curveOf(run, logged, { name: run.name, colour: runColour(run) });
      if (key) lines.set(key, [...(lines.get(key) ?? []), line]);
    }
  }
  const charts = worthDrawing(lines).map((key) => () => figureChart(key, lines.get(key), view, { hasLegend: false }));
  if (runs.length === 1) return [...heldOutRewards(runs[0]), ...charts];
  const heldOut = [...Map.groupBy(runs, (run) => run.learning.figure)].flatMap(([name, own]) => {
    const series = own.flatMap((run) => heldOutOf(run, view.domain));
    const note = [view.domain ?? "The mean over domains", leftOut(own.flatMap((run) => run.held_out))];
    const options = { note, isShare: name !== "reward", hasLegend: false };
    return series.length ? [() => chart(`Held-out ${name}`, series, options)] : [];
  });
  return [...heldOut, ...charts];
}

/** For a chart's note: the largest share of attempts that any of its points leaves out. */
function leftOut(series) {
  const most = largest(series.flatMap(({ broken }) => broken));
  return most > 0 && `. Up to ${percent(most)} broke, and are left out`;
}

/** A chart for each domain that has several rewards, with a line for each. */
function heldOutRewards(run) {
  const tasks = run.held_out.filter(({ rewards }) => Object.keys(rewards).length > 1);
  return tasks.map((task) => () => {
    const series = Object.entries(task.rewards).map(([key, values], index) => {
      const style = { name: key.slice("rewards/".length), colour: seriesColour(index) };
      return { ...style, steps: task.steps, values, low: values, high: values, changes: run.changes };
    });
    const note = ["Before weighting", run.held_out.length > 1 && `, on ${task.task}`, leftOut([task])];
    return chart("Held-out rewards", series, { note });
  });
}

function heldOutOf(run, domain) {
  const tasks = run.held_out.filter(({ task }) => !domain || task === domain);
  const style = { name: run.name, colour: runColour(run), changes: run.changes };
  if (tasks.length < 2) return tasks.map((task) => ({ ...task, ...style }));
  const steps = tasks[0].steps.filter((step) => tasks.every((task) => task.steps.includes(step)));
  const values = steps.map((step) => sum(tasks.map((task) => task.values[task.steps.indexOf(step)])) / tasks.length);
  return [{ ...style, steps, values, low: values, high: values }];
}

function curveRows(runs) {
  const members = ([family, own]) => Object.entries(own).map(([name, values]) => [`${family}: ${name}`, values]);
  const columns = runs.map(
    ({ curves }) => new Map([...Object.entries(curves.figures), ...Object.entries(curves.families).flatMap(members)]),
  );
  const keys = unique(columns.flatMap((own) => [...own.keys()]));
  const rows = runs.flatMap((run, place) =>
    run.curves.steps.map((step, at) => [run.name, step, ...keys.map((key) => columns[place].get(key)?.[at])]),
  );
  return [["run", "step", ...keys], ...rows];
}

function curvesSection(runs, view) {
  const body = element(".grid");
  const more = element("p");
  const draw = () => {
    const charts = overallCharts(runs, view);
    const shown = view.showsEveryCurve ? charts : charts.slice(0, FIRST_CHARTS);
    redraw(
      body,
      shown.map((make) => make()),
    );
    const showAll = () => draw(Object.assign(view, { showsEveryCurve: true }));
    fill(
      more,
      shown.length < charts.length &&
        button(`Show ${count(charts.length - shown.length, "more curve")}`, showAll, "link"),
    );
  };
  const domains = unique(runs.flatMap((run) => run.domains));
  const canChoose = runs.length > 1 && domains.length > 1;
  if (!canChoose || !domains.includes(view.domain)) view.domain = null;
  draw();

  const choices = [[null, "All domains"], ...domains.map((domain) => [domain, domain])];
  const onchange = ({ target }) => view.change({ smoothing: Number(target.value) });
  const width = largest(runs.map((run) => run.curves.width));
  const controls = [
    width > 1 && element("span.small", `A point is the mean of ${runs.length > 1 ? "up to " : ""}${width} steps`),
    canChoose && menu("Domain of the curves", choices, view.domain, (domain) => draw(Object.assign(view, { domain }))),
    element(
      "label",
      "Smoothing",
      element("input", { type: "range", min: 0, max: 1, step: 0.1, value: view.smoothing, onchange }),
    ),
    exportButton("curves", () => curveRows(runs)),
  ];
  const key = runs.length > 1 && legend(runs.map((run) => ({ name: run.name, colour: runColour(run) })));
  return section("curves", "Curves", controls, key, body, more);
}

/** Ten lines are all that colours can tell apart, so more domains take several charts. */
function domainsSection(run, view) {
  const lines = new Map();
  for (const key of Object.keys(run.curves.figures)) {
    const name = domainOf(run, key);
    if (!name) continue;
    const own = withinDomain(run, key, name);
    lines.set(own, [...(lines.get(own) ?? []), curveOf(run, key, { name, colour: domainColour(run, name) })]);
  }
  const charts = worthDrawing(lines).flatMap((key) => {
    const pages = Map.groupBy(lines.get(key), ({ name }) => Math.floor(run.domains.indexOf(name) / MOST_LINES));
    return [...pages.values()].map((series) => figureChart(key, series, view, { hasLegend: true, latest: false }));
  });
  return charts.length > 0 && section("domains", "By domain", runLabel(run), element(".grid.wide", charts));
}

function timeChart({ curves }, view) {
  const parts = Object.keys(curves.seconds).filter((key) => key !== "seconds");
  const rest = curves.figures.seconds.map((whole, at) =>
    Math.max(0, whole - sum(parts.map((key) => curves.figures[key][at] ?? 0))),
  );
  const whole = curves.seconds.seconds;
  const series = [
    ...parts.map((key) => [key.replace("_seconds", "").replaceAll("_", " "), curves.figures[key], curves.seconds[key]]),
    ["update", rest, Math.max(0, whole - sum(parts.map((key) => curves.seconds[key])))],
  ].map(([name, values, total], index) => ({
    name,
    values,
    steps: curves.steps,
    colour: seriesColour(index),
    aside: percent(total / whole),
  }));
  const note = "Seconds, without evaluations and checkpoints";
  return chart("Where the time went", series, { note, isStacked: true, smoothing: view.smoothing });
}

/** [title, note] of the families whose members make up a whole. Any other family gets a line for each member. */
const MIXES = new Map([
  ["draw_share", ["Domain mix", "Shares of each step's problems"]],
  [
    "curriculum/sampled_bucket_count",
    ["Curriculum mix", "Shares of each step's problems, by bucket; 0 is the easiest"],
  ],
  ["curriculum/bucket_prob", ["Curriculum's aim", "The chance of drawing from each bucket"]],
  ["endings", ["How episodes ended", "Shares of each step's rollouts"]],
  ["blocks", ["Block sizes", "Shares of each step's rollouts"]],
]);

function familyCharts(run, view) {
  const { families, steps } = run.curves;
  const known = [...MIXES.keys()].filter((family) => family in families);
  const isRepeat = (family) =>
    !MIXES.has(family) && known.some((own) => JSON.stringify(families[own]) === JSON.stringify(families[family]));
  return unique([...known, ...Object.keys(families)])
    .filter((family) => !isRepeat(family))
    .map((family) => {
      const colour = (name, index) => (family === "draw_share" ? domainColour(run, name) : seriesColour(index));
      const series = Object.entries(families[family]).map(([name, values], index) => ({
        name,
        values,
        steps,
        colour: colour(name, index),
      }));
      const [title, note] = MIXES.get(family) ?? describeFigure(family);
      const isMix = MIXES.has(family);
      return (
        series.length > 1 && chart(title, series, { note, isShare: isMix, isStacked: isMix, smoothing: view.smoothing })
      );
    });
}

function stepsSection(run, view) {
  const charts = [run.curves.seconds.seconds > 0 && timeChart(run, view), familyCharts(run, view)];
  return section("steps", "Inside a step", runLabel(run), element(".grid.wide", charts));
}
