// Lays the page out from its contents, and again whenever the reader chooses another run, theme or smoothing.

const contents = JSON.parse(document.getElementById("contents").textContent);
const trained = contents.runs.filter((run) => !run.results && !run.is_stage);
const SECTIONS = {
  sweep: "Sweep",
  runs: "Runs",
  overview: "Overview",
  curves: "Curves",
  domains: "Domains",
  steps: "Steps",
  rollouts: "Rollouts",
  settings: "Settings",
};

const runColour = (run) => seriesColour(Math.max(0, trained.indexOf(run)));
const domainColour = (run, domain) => seriesColour(Math.max(0, run.domains.indexOf(domain)));
const runLabel = (run) => contents.runs.length > 1 && element("span.small", run.name);

const view = {
  run: contents.runs.find((run) => !run.is_stage),
  compared: trained.slice(0, 6),
  smoothing: 0.3,
  theme: matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light",
  change(changes) {
    const top = scrollY;
    Object.assign(view, changes);
    layOut();
    scrollTo(0, top);
  },
  open(run) {
    view.change({ run });
    document.getElementById("overview").scrollIntoView();
  },
};

function sectionsOf(run) {
  const drawn = (run.is_stage ? [run] : unique([...view.compared, run])).filter(({ step }) => step);
  const charts = run.step > 0 && [run.domains.length > 1 && domainsSection(run, view), stepsSection(run, view)];
  const curves = !run.results && drawn.length > 0 && curvesSection(drawn, view);
  return [overviewSection(run, view), curves, charts, rolloutsSection(run, view), settingsSection(run)];
}

function layOut() {
  document.documentElement.dataset.theme = view.theme;
  const sections = [
    contents.sweeps.map(sweepSection),
    contents.left_out > 0 &&
      element(
        "p.small",
        `The page has no room for ${count(contents.left_out, "more run")}. Name their folders to see them.`,
      ),
    trained.length > 1 && comparisonSections(trained, view),
    view.run && sectionsOf(view.run),
  ]
    .flat(Infinity)
    .filter(Boolean);
  const other = view.theme === "dark" ? "light" : "dark";
  const controls = element(
    ".row.push",
    contents.runs.length > 1 &&
      menu(
        "Run",
        contents.runs.map((run) => [run, run.name]),
        view.run,
        (run) => view.change({ run }),
      ),
    button(other === "dark" ? "Dark" : "Light", () => view.change({ theme: other })),
  );
  const links = unique(sections.map(({ id }) => id).filter(Boolean)).map((id) =>
    element("a", { href: `#${id}` }, SECTIONS[id]),
  );
  redraw(
    document.getElementById("page"),
    element("nav", element(".row", element("span.brand", "etude"), links, controls)),
    element(
      "main",
      sections,
      element(
        "footer.small",
        `Written by etude ${contents.version} on ${contents.written}. Run the same command for newer figures.`,
      ),
    ),
  );
}

document.title = `${contents.title} · etude`;
layOut();
