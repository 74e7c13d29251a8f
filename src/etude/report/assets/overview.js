// What the page says first: a sweep's table, runs side by side, and whether the chosen run is learning.

const ANSWERS = { yes: "learning", worse: "worse", unclear: "no clear change", unknown: "cannot tell" };

/** Advice names settings, which are easier to find when set as code. */
function withSettings(text) {
  const parts = text.split(/(`\w+`|\b[a-z]{2,}(?:[._][a-z]+)+(?:=\w+)?)/);
  return parts.map((part, place) => (place % 2 ? element("code", part.replaceAll("`", "")) : part));
}

function heading(run) {
  const facts = run.facts.map(([name, value]) => element("span.soft", name, element("b", value)));
  return element("header", element("h1", run.name), element(".facts.row", facts));
}

/** The next best thing to a held-out change. */
function trainingChart(run, view) {
  const { figures } = run.curves;
  const key = ["pass_rate", "reward", "loss"].find((own) => own in figures);
  return key && figureChart(key, [curveOf(run, key, { name: run.name, colour: runColour(run) })], view);
}

/** How a run's held-out figure, and a difference in it, are written. */
function wordingOf({ learning }) {
  return learning.figure === "reward"
    ? { level: figure, gain: (value) => (value > 0 ? "+" : "") + figure(value), unit: "reward", isShare: false }
    : { level: percent, gain: points, unit: "points", isShare: true };
}

function verdict(run, view) {
  const { answer, headline, sentence, overall } = run.learning;
  const tile = (name, value) => element("", element("dt.small", name), element("dd", value));
  const { level, gain, unit, isShare } = wordingOf(run);
  const tiles = overall && [
    tile("Before", level(overall.before)),
    tile("After", level(overall.after)),
    tile(`Change, in ${unit}`, [
      gain(overall.after - overall.before),
      " ",
      element("span.small", `${gain(overall.low)} to ${gain(overall.high)}`),
    ]),
  ];
  const byDomain = run.held_out.map((task) => ({
    ...task,
    name: task.task,
    colour: domainColour(run, task.task),
    changes: run.changes,
  }));
  const series = byDomain.length > 1 && byDomain.length <= MOST_LINES ? byDomain : heldOutOf(run, null);
  const note =
    byDomain.length > MOST_LINES ? "The mean over domains" : byDomain.length > 4 ? "By domain" : "With 95% intervals";
  return element(
    `.card.verdict.${answer}`,
    element(
      "",
      element("p.soft", "Is it learning?"),
      element("p.answer", headline),
      element("p", withSettings(sentence)),
      [...run.earlier, ...run.changes.map(({ text }) => text)].map((line) => element("p.small", line)),
      element("dl.tiles", tiles, run.step > 0 && tile("Training time", duration(run.curves.seconds.seconds ?? 0))),
    ),
    overall
      ? chart(`Held-out ${run.learning.figure}`, series, { note: [note, leftOut(run.held_out)], isShare })
      : trainingChart(run, view),
  );
}

const EVIDENCE = {
  truncation: "truncated",
  verifier_errors: "error",
  crashes: "error",
  crashes_scored: "error",
  no_signal: "flat",
  entropy_collapse: "flat",
  gamed_reward: "rewarded",
};

function noWarnings(run) {
  const checked =
    "Checked at every step for groups with no signal, truncation, entropy collapse, sampler-trainer mismatch, " +
    `${"pass_rate" in run.curves.figures ? "reward without correctness, " : ""}crashes and verifier errors.`;
  return (
    run.is_diagnosed &&
    !run.faults.length &&
    element(".card.notice.plain", element(".row", element("h3", "No warnings"), element("span.small", checked)))
  );
}

/** Either those that spoil most of the run's latest rollouts, or the others. */
function warnings(run, view, areUrgent) {
  const faults = run.faults.filter((fault) => (fault.is_urgent && fault.last_step === run.step) === areUrgent);
  return faults.map(({ name, title, advice, first_step: first, last_step: last }) => {
    const lasts = last === run.step;
    const when = lasts
      ? `First seen at step ${first}, and still there`
      : `Seen from step ${first} to ${last}, and not since`;
    const evidence =
      EVIDENCE[name] &&
      run.training.shown > 0 &&
      button("See the rollouts", () => view.browse(EVIDENCE[name]), "link.push");
    const top = element(".row", element("h3", title), element("span.small", when), evidence);
    return element(`.card.notice.${lasts ? "warning" : "plain"}`, top, element("p", withSettings(advice)));
  });
}

/** Columns for rows whose `changeOf` is a held-out change, or missing, in the run that `runOf` gives. */
function changeColumns(rows, changeOf, runOf) {
  // Rewards and pass rates do not share an axis.
  const axis = ({ unit }) => {
    const alike = rows.filter((row) => changeOf(row) && wordingOf(runOf(row)).unit === unit).map(changeOf);
    return [Math.min(0, ...alike.map(({ low }) => low)), Math.max(0.01, ...alike.map(({ high }) => high))];
  };
  const of = (read) => (row) => (changeOf(row) ? read(changeOf(row), wordingOf(runOf(row))) : null);
  const gain = ({ before, after }) => after - before;
  return [
    ...["before", "after"].map((key) => ({
      title: key,
      isNumber: true,
      value: of((own) => own[key]),
      show: of((own, { level }) => level(own[key])),
    })),
    { title: "change", isNumber: true, value: of(gain), show: of((own, wording) => wording.gain(gain(own))) },
    ...["low", "high"].map((key) => ({ title: key, value: of((own) => own[key]), show: false })),
    {
      title: "95% interval",
      show: of((own, wording) =>
        element(
          ".row",
          intervalBar(gain(own), own.low, own.high, ...axis(wording), own.answer),
          element("span.small.number", `${wording.gain(own.low)} to ${wording.gain(own.high)}`),
        ),
      ),
    },
  ];
}

function domainChanges(run) {
  const { domains } = run.learning;
  const columns = [
    { title: "domain", value: (change) => change.task },
    { title: "problems", isNumber: true, value: (change) => change.problems },
    ...changeColumns(
      domains,
      (change) => change,
      () => run,
    ),
  ];
  return domains.length > 1 && table("domains", domains, columns)[0];
}

function evaluationResults({ results, notes }) {
  const share = (title, read) => ({ title, isNumber: true, value: read, show: (row) => percent(read(row)) });
  const number = (title, read) => ({ title, isNumber: true, value: read, show: (row) => figure(read(row)) });
  const samples = largest(results.map((row) => row.samples));
  const endsOf = (row) => row.interval ?? row.score_interval;
  const interval = (row) =>
    element(
      ".row",
      row.interval && intervalBar(row["pass@1"], ...row.interval, 0, 1),
      element("span.small.number", endsOf(row)?.map(row.interval ? percent : figure).join(" to ")),
    );
  const named = results.map((row) => Object.keys(row).filter(isReward));
  const rewards = unique(named.filter((own) => own.length > 1).flat());
  const columns = [
    { title: "task", value: (row) => row.task },
    number("step", (row) => row.step),
    number("max tokens", (row) => row.max_tokens),
    number("block size", (row) => row.block_size),
    number("problems", (row) => row.problems),
    share("pass@1", (row) => row["pass@1"]),
    number("reward", (row) => (row["pass@1"] == null ? row.score : null)),
    ...["low", "high"].map((title, end) => ({ title, value: (row) => endsOf(row)?.[end], show: false })),
    { title: "95% interval", show: interval },
    share("broken, left out", (row) => row.broken || null),
    ...rewards.map((key) => number(key, (row) => row[key])),
    ...(samples > 1 ? [`pass@${samples}`, `pass^${samples}`] : []).map((key) => share(key, (row) => row[key])),
    number("tokens", (row) => row.length),
    number("passes", (row) => row.passes),
    share("truncated", (row) => row.truncated),
    number("long prompts", (row) => row.long_prompts || null),
    number("verifier errors", (row) => row.verifier_errors || null),
  ];
  const metrics = unique(results.flatMap((row) => Object.keys(row.metrics))).map((key) => {
    const title = key.replaceAll("_", " ");
    return number(columns.some((own) => own.title === title) ? `${title} metric` : title, (row) => row.metrics[key]);
  });
  const [body, exporter] = table("results", results, [...columns, ...metrics]);
  return [
    body,
    element(
      ".row",
      element(
        "",
        notes.map((note) => element("p.small", note)),
      ),
      element(".push", exporter),
    ),
  ];
}

function overviewSection(run, view) {
  const body = run.results
    ? evaluationResults(run)
    : [warnings(run, view, true), verdict(run, view), warnings(run, view, false), noWarnings(run), domainChanges(run)];
  return section("overview", null, null, heading(run), body);
}

/** The best of each column of accuracies or rewards is marked, and the rest are shaded by how near they come. */
function sweepSection({ name, columns, lines, notes }) {
  const figures = (title) => {
    const mean = (line) => line.figures[title]?.[0];
    const deviation = (line) => line.figures[title]?.[1];
    const means = lines.map(mean).filter((value) => value != null);
    const [worst, best] = [Math.min(...means), Math.max(...means)];
    const isRanked = (line) => title !== "passes" && !title.endsWith(" broken") && best > worst && mean(line) != null;
    const show = (line) => {
      const style = { "--heat": isRanked(line) ? (mean(line) - worst) / (best - worst) : 0 };
      const [centre, spread] = line.texts[title] ?? ["–"];
      return element(".heat", { style }, centre, spread && element("span.small", `± ${spread}`));
    };
    const tone = (line) => (isRanked(line) && mean(line) === best ? "best" : "");
    return [
      { title, isNumber: true, value: mean, show, tone },
      { title: `${title} sd`, value: deviation, show: false },
    ];
  };
  const labels = Object.keys(lines[0]?.labels ?? {}).map((title) => ({ title, value: (line) => line.labels[title] }));
  const [body, exporter] = table("sweep", lines, [
    ...labels,
    ...columns.flatMap(figures),
    { title: "seeds", isNumber: true, value: (line) => line.seeds },
  ]);
  const top = element(".row", element("h1", name), lines.length > 0 && element(".push", exporter));
  return section(
    "sweep",
    null,
    null,
    top,
    lines.length > 0 && body,
    element(
      "",
      notes.map((note) => element("p.small", note)),
    ),
  );
}

function comparisonSections(runs, view) {
  const tick = (run) => {
    const onchange = ({ target }) =>
      view.change({ compared: runs.filter((own) => (own === run ? target.checked : view.compared.includes(own))) });
    return element("input", {
      type: "checkbox",
      checked: view.compared.includes(run),
      ariaLabel: `Draw ${run.name}`,
      onchange,
    });
  };
  const name = (run) =>
    element(
      ".row",
      tick(run),
      swatch(runColour(run)),
      button(run.name, () => view.open(run), "link"),
    );
  const faults = (run) => run.faults.map(({ title }) => title);
  const flag = (run) => {
    const titles = faults(run);
    const text = titles.length === 1 ? titles[0] : count(titles.length, "warning");
    return titles.length > 0 && element("span.badge.warning", { title: titles.join("\n") }, text);
  };
  const broken = (run) => largest([0, ...run.held_out.flatMap((task) => task.broken)]) || null;
  const hasRewards = runs.some((run) => !wordingOf(run).isShare);
  const [body, exporter] = table(
    "runs",
    runs,
    [
      { title: "run", value: (run) => run.name, show: name },
      { title: "steps", isNumber: true, value: (run) => run.step },
      { title: "figure", value: (run) => (hasRewards ? run.learning.figure : null) },
      ...changeColumns(
        runs,
        (run) => run.learning.overall,
        (run) => run,
      ),
      { title: "broken, at most", isNumber: true, value: broken, show: (run) => percent(broken(run)) },
      {
        title: "held-out",
        value: (run) => ANSWERS[run.learning.answer],
        show: ({ learning: { answer } }) => badge(answer, ANSWERS[answer]),
      },
      { title: "warnings", value: (run) => faults(run).join("; "), show: flag },
    ],
    (run) => (run === view.run ? "current" : ""),
  );
  const hint = element("span.small", "Tick a run to draw its curves, or open it by its name");
  return section("runs", "Runs", [hint, exporter], body, differences(view.compared));
}

function differences(runs) {
  const keys = unique(runs.flatMap((run) => Object.keys(run.settings)));
  const differing = keys.filter((key) => unique(runs.map((run) => run.settings[key])).length > 1);
  const columns = [
    { title: "settings that differ", show: (key) => element("code.soft", key) },
    ...runs.map((run) => ({
      title: [swatch(runColour(run)), run.name],
      show: (key) => element("code", run.settings[key] ?? "–"),
    })),
  ];
  return differing.length > 0 && table("settings", differing, columns)[0];
}

function settingsSection(run) {
  const lines = Object.entries(run.settings).map(([key, value]) =>
    element("", element("dt", key), element("dd", value)),
  );
  return section("settings", "Settings", runLabel(run), element(".card", element("dl.settings", lines)));
}
