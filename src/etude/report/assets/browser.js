// The rollout browser. An entry is a training group, or a held-out problem with a side for each evaluation of it.

const ENTRIES_AT_ONCE = 60;

/** A side's pass rate, or its mean reward if it has none. It is NaN if no attempt was judged. */
function result({ attempts }) {
  const judged = attempts.filter((attempt) => outcome(attempt) !== "error");
  return sum(judged.map(({ correct, score }) => Number(correct ?? score))) / judged.length;
}

const some = (test) => (sides) => sides.some(({ attempts }) => attempts.some(test));
const having = (kind) => some((attempt) => outcome(attempt) === kind);
const isMixed = (sides) => having("right")(sides) && having("wrong")(sides);
const NEEDING_PASS_RATE = ["right", "wrong", "mixed", "rewarded"];

/** Each is [label, a test of an entry's sides, the only tab that offers it]. */
const VERDICTS = new Map([
  ["any", ["Any verdict", () => true]],
  ["gained", ["Gained", (sides) => result(sides.at(-1)) > result(sides[0]), "held"]],
  ["lost", ["Lost", (sides) => result(sides.at(-1)) < result(sides[0]), "held"]],
  ["right", ["Right", having("right")]],
  ["wrong", ["Wrong", having("wrong")]],
  ["mixed", ["Right and wrong", isMixed, "training"]],
  ["flat", ["No signal", (sides) => !some(({ advantage }) => advantage)(sides), "training"]],
  ["rewarded", ["Wrong but favoured", some((own) => outcome(own) === "wrong" && own.advantage > 0), "training"]],
  ["truncated", ["Truncated", some(isTruncated)]],
  ["error", ["Verifier error or crash", having("error")]],
]);

function entriesOf({ logs }, tab) {
  const sides = logs.flatMap((log) => log.groups.map((group) => ({ ...group, log })));
  if (tab === "training") return sides.reverse().map((side) => ({ ...side, sides: [side] }));
  const problems = Map.groupBy(sides, ({ domain, problem }) => JSON.stringify([domain, problem]));
  return [...problems.values()]
    .map((own) => ({ ...own[0], sides: own }))
    .sort((a, b) => b.sides.length - a.sides.length);
}

const textsIn = (value) =>
  typeof value === "string" ? [value] : value && typeof value === "object" ? Object.values(value).flatMap(textsIn) : [];

function searchable(side) {
  const contents = (all) =>
    all?.map(({ content, tool_calls: calls }) => [content, calls?.map((call) => call.function)]);
  const own = side.attempts.map(({ completion, error, transcript, artefacts }) => [
    completion,
    error,
    contents(transcript),
    artefacts,
  ]);
  return (side.text ??= textsIn([side.problem, contents(asMessages(side.prompt)), own]).join("\n"));
}

function dots(entry, tab) {
  if (having("scored")(entry.sides)) {
    const ends = unique([entry.sides[0], entry.sides.at(-1)]).map(result);
    const text = ends.map((mean) => figure(Number.isNaN(mean) ? null : mean)).join(" → ");
    return element("span.small.dots.push", { title: "Mean reward" }, text);
  }
  const kindOf = (rate) => (Number.isNaN(rate) ? "error" : rate >= 0.5 ? "right" : "wrong");
  const kinds =
    tab === "training" || entry.sides.length === 1 ? entry.attempts.map(outcome) : entry.sides.map(result).map(kindOf);
  const [right, wrong] = ["right", "wrong"].map((own) => kinds.filter((kind) => kind === own).length);
  const broken = kinds.length - right - wrong;
  if (kinds.length > 12)
    return element("span.small.dots.push", `${right} of ${right + wrong} right`, broken > 0 && `, ${broken} broken`);
  return element(
    "span.dots.push",
    kinds.map((kind) => element(`span.dot.${kind}`, { title: kind })),
  );
}

function cards(side, pattern) {
  const rest = side.size - side.attempts.length;
  const best = side.attempts.toSorted((a, b) => b.reward - a.reward);
  return [
    best.map((attempt) => attemptCard(attempt, pattern)),
    rest > 0 && element("p.small", `The page had no room for ${rest} more.`),
  ];
}

function detail(entry, chosenLog, pattern) {
  const node = element(".opened");
  const { sides } = entry;
  const chosen = sides.find(({ log }) => log === chosenLog) ?? sides.at(-1);
  const shown = sides.length > 1 ? [sides[0], chosen === sides[0] ? sides.at(-1) : chosen] : sides;
  const column = (side, place) => {
    const choices = sides.map((own) => [own, own.log.label]);
    const chooser = menu(place ? "After" : "Before", choices, side, (own) => {
      shown[place] = own;
      draw();
    });
    return element(".side", element(".row", chooser), cards(side, pattern));
  };
  const draw = () => {
    const attempts = shown.flatMap((side) => side.attempts);
    const isLong = attempts.some(({ transcript, completion }) => transcript || completion.length > 600);
    const body =
      shown.length > 1
        ? element(".sides", shown.map(column))
        : element(`.attempts.${isLong ? "long" : ""}`, cards(entry, pattern));
    const about = [shown.length === 1 && entry.log.label, entry.domain, `problem ${entry.problem}`]
      .filter(Boolean)
      .join(" · ");
    const replay = body.querySelector(".canvas") && player(body, largest(attempts.map(({ passes }) => passes)));
    fill(node, element("p.small", about), messages(asMessages(entry.prompt), pattern), replay, body);
  };
  draw();
  return node;
}

function account(excerpt, tab, run) {
  const [kind, unit] =
    tab === "training" ? ["training", "step"] : run.results ? ["evaluated", "cell"] : ["held-out", "evaluation"];
  const hidden = excerpt.confidential ? " Confidential problems are never shown." : "";
  if (excerpt.is_whole)
    return `All ${count(excerpt.shown, `${kind} rollout`)}${hidden && " that may be shown"}.${hidden}`;
  const how = tab === "training" ? "whole groups, chosen at random" : "problems chosen at random, the same each time";
  const where =
    excerpt.logs.length < excerpt.of_logs
      ? `${excerpt.logs.length} of the ${count(excerpt.of_logs, unit)}, evenly spaced`
      : `every ${unit}`;
  const errors = excerpt.favours_errors ? " Some groups with verifier errors were added." : "";
  return `A sample of ${count(excerpt.shown, `${kind} rollout`)}: ${how}, from ${where}.${errors} The figures above cover every rollout.${hidden}`;
}

function rolloutRows(entries) {
  const columns = ["sample", "correct", "reward", "advantage", "finish", "length", "error", "completion"];
  const own = ({ log, domain, problem, prompt, attempts }) =>
    attempts.map((attempt) => [
      log.label,
      domain,
      problem,
      asText(prompt),
      ...columns.map((key) => attempt[key]),
      attempt.artefacts?.patch,
    ]);
  return [
    ["from", "domain", "problem", "prompt", ...columns, "patch"],
    ...entries.flatMap((entry) => entry.sides.flatMap(own)),
  ];
}

function matching(entries, { log, domain, verdict }, pattern) {
  const [, fits] = VERDICTS.get(verdict);
  return entries.filter((entry) => {
    const sides = entry.sides.filter((side) => !log || side.log === log);
    if (!sides.length || (domain && entry.domain !== domain)) return false;
    const judged = ["gained", "lost"].includes(verdict) ? [entry.sides[0], sides.at(-1)] : sides;
    return fits(judged) && (!pattern || sides.some((side) => pattern.test(searchable(side))));
  });
}

/** A list that grows on request. The arrow keys move through it. */
function entryList(entries, tab, open) {
  const list = element(".entries", element("p.small", count(entries.length, tab === "training" ? "group" : "problem")));
  const item = (entry) => {
    const onclick = ({ currentTarget }) => {
      list.querySelector("[aria-current]")?.removeAttribute("aria-current");
      currentTarget.ariaCurrent = "true";
      open(entry);
    };
    const place = element("span.small", tab === "training" && `${entry.log.label} · `, entry.domain);
    const question = asText(asMessages(entry.prompt).at(-1)?.content).slice(0, 300);
    return element(
      "button.entry",
      { onclick },
      element(".row", place, dots(entry, tab)),
      element("span.question", question),
    );
  };
  const extend = (start) => {
    const end = start + ENTRIES_AT_ONCE;
    list.append(...entries.slice(start, end).map(item));
    const showMore = ({ target }) => {
      target.remove();
      extend(end);
    };
    if (end < entries.length) list.append(button("Show more", showMore, "entry"));
  };
  list.onkeydown = (event) => {
    const next = { ArrowDown: event.target.nextElementSibling, ArrowUp: event.target.previousElementSibling }[
      event.key
    ];
    if (!next?.matches(".entry")) return;
    event.preventDefault();
    next.focus();
    next.click();
  };
  extend(0);
  // A group that is all right or all wrong says least, so another near the top opens first.
  const telling = entries.slice(0, 6).findIndex(({ sides }) => isMixed(sides));
  list.querySelectorAll(".entry")[Math.max(0, telling)]?.click();
  return list;
}

function browser(run, filter, tabs) {
  const { tab } = filter;
  const all = entriesOf(run[tab], tab);
  const results = element(".results");
  let found = [];
  const search = (changes) => {
    const { text } = Object.assign(filter, changes);
    const pattern = text && new RegExp(`(${text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
    const pane = element(".detail", element("p.soft", "No rollout on this page fits these filters."));
    const open = (entry) => fill(pane, detail(entry, filter.log, pattern)).scrollTo(0, 0);
    found = matching(all, filter, pattern);
    fill(results, entryList(found, tab, open), pane);
  };
  search({});

  const choice = (name, key, options) => menu(name, options, filter[key], (value) => search({ [key]: value }));
  const logs = [[null, run.results ? "All cells" : "All steps"], ...run[tab].logs.map((log) => [log, log.label])];
  const domains = unique(all.map(({ domain }) => domain)).sort();
  const hasOutcomes = all.some(({ sides }) => having("right")(sides) || having("wrong")(sides));
  const verdicts = [...VERDICTS]
    .filter(([, [, , only]]) => !only || only === tab)
    .filter(([key]) => !NEEDING_PASS_RATE.includes(key) || hasOutcomes)
    .map(([key, [label]]) => [key, label]);
  const box = { type: "search", placeholder: "Search prompts and answers", ariaLabel: "Search", value: filter.text };
  const filters = element(
    ".filters.row",
    tabs,
    choice("Step", "log", logs),
    domains.length > 1 && choice("Domain", "domain", [[null, "All domains"], ...domains.map((own) => [own, own])]),
    choice("Verdict", "verdict", verdicts),
    element("input", { ...box, oninput: ({ target }) => search({ text: target.value }) }),
    exportButton("rollouts", () => rolloutRows(found)),
  );
  return [element("p.small.account", account(run[tab], tab, run)), element(".card.browser", filters, results)];
}

function rolloutsSection(run, view) {
  const tabs = [
    ["training", "Training groups"],
    ["held", "Held-out, before and after"],
  ].filter(([tab]) => run[tab]?.shown);
  const node = section("rollouts", "Rollouts", runLabel(run));
  const heading = node.firstChild;
  const open = (tab, verdict = "any") => {
    view.filter = { run, tab, verdict, log: null, domain: null, text: "" };
    draw();
  };
  const draw = () => {
    const switches = tabs.map(([tab, label]) =>
      element("button", { ariaPressed: tab === view.filter.tab, onclick: () => open(tab) }, label),
    );
    fill(node, heading, browser(run, view.filter, tabs.length > 1 && element(".tabs", switches)));
  };
  view.browse = (verdict) => {
    open("training", verdict);
    node.scrollIntoView();
  };
  if (!tabs.length) {
    const isHidden = run.training?.confidential || run.held.confidential;
    return fill(
      node,
      heading,
      element(
        "p.card.soft",
        isHidden ? "These problems are confidential, so they are never shown." : "There are no rollouts to show.",
      ),
    );
  }
  if (view.filter?.run === run) draw();
  else open(tabs[0][0]);
  return node;
}
