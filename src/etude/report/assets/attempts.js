// One rollout: its text, an agent's transcript and patch, or a diffusion model's canvas.

/** An attempt in a domain without a pass rate has no `correct`, and is only scored. */
function outcome({ error, finish, correct }) {
  if (error != null || finish === "crashed") return "error";
  return correct == null ? "scored" : correct ? "right" : "wrong";
}

const isTruncated = (attempt) => ["max_tokens", "context_full"].includes(attempt.finish);
const asText = (value) => (typeof value === "string" ? value : value == null ? "" : JSON.stringify(value, null, 1));
const asMessages = (prompt) => (typeof prompt === "string" ? [{ role: "user", content: prompt }] : prompt);

/** Text with what was searched for marked. */
function marked(text, pattern) {
  return pattern ? text.split(pattern).map((part, place) => (place % 2 ? element("mark", part) : part)) : text;
}

function callText({ function: { arguments: given } }) {
  const entries = typeof given === "string" ? [["", given]] : Object.entries(given ?? {});
  return entries.map(([name, value]) => (entries.length > 1 ? `\n  ${name}: ` : "") + asText(value)).join("");
}

function messages(all, pattern) {
  const one = ({ role, content, tool_calls: calls }) =>
    element(
      `.message.${["assistant", "tool"].includes(role) ? role : ""}`,
      element(".role", asText(role), !asText(content).trim() && !calls && " · empty"),
      asText(content).trim() && element("pre", marked(asText(content).trimEnd(), pattern)),
      calls?.map((call) =>
        element("pre.call", element("b", asText(call.function.name)), marked(callText(call), pattern)),
      ),
    );
  return element(".messages", all.map(one));
}

function artefact(name, text, pattern) {
  const kind = (line) =>
    /^(diff |index |--- |\+\+\+ |@@)/.test(line) ? "place" : { "+": "gained", "-": "lost" }[line[0]];
  const lines = text
    .replace(/\n$/, "")
    .split("\n")
    .map((line) => element(`span.${(name === "patch" && kind(line)) || ""}`, marked(line, pattern)));
  return element("", element(".role", name), text.trim() ? element("pre.patch", lines) : element("p.small", "Empty"));
}

/** The canvas, with a `showPass` that sets it as it stood after that many passes. Later reveals are shaded more strongly. */
function canvas({ pieces, revealed_at: revealedAt, block_ends: blockEnds, withdrawn }, passes) {
  const length = Math.min(pieces.length, blockEnds.at(-1) ?? pieces.length);
  const late = (at) => (at ?? 0) / Math.max(1, passes - 1);
  const title = (at) => (at == null ? "never revealed" : `pass ${at + 1}`);
  const spans = revealedAt
    .slice(0, length)
    .map((at) => element("span", { title: title(at), style: { "--late": late(at) } }));
  const ends = new Set(blockEnds);
  const stood = Map.groupBy(withdrawn, ([place]) => place);
  const node = element(
    "pre.canvas",
    spans.map((span, place) => [span, ends.has(place + 1) && element("span.boundary")]),
  );
  node.showPass = (done, isOver) =>
    spans.forEach((span, place) => {
      const earlier = stood.get(place)?.find(([, , writtenAt, removedAt]) => writtenAt < done && done <= removedAt);
      const text = earlier ? earlier[1] : pieces[place];
      const at = revealedAt[place] ?? Infinity;
      const isFresh = at === done - 1 && !isOver;
      const state = earlier ? "withdrawn" : at >= done ? "masked" : isFresh ? "fresh" : "";
      span.className = `piece ${state} ${text == null ? "blank" : ""}`;
      span.textContent = (text ?? "·").replaceAll("\n", "↵\n");
    });
  return node;
}

/** One control for every canvas in `holder`, so that a group unmasks together. */
function player(holder, passes) {
  let timer = null;
  const slider = element("input", {
    type: "range",
    min: 0,
    max: passes,
    value: passes,
    ariaLabel: "Pass",
    oninput: () => stop(),
  });
  const place = element("span.small.number");
  const toggle = button("Replay", () => (timer ? stop() : play()));
  const show = () => {
    for (const node of holder.querySelectorAll(".canvas"))
      node.showPass(slider.valueAsNumber, slider.valueAsNumber === passes);
    place.textContent = `pass ${slider.value} of ${passes}`;
  };
  const stop = () => {
    timer = clearInterval(timer);
    toggle.textContent = "Replay";
    show();
  };
  const play = () => {
    if (slider.valueAsNumber === passes) slider.value = 0;
    const advance = () => {
      slider.stepUp();
      if (slider.valueAsNumber < passes && slider.isConnected) show();
      else stop();
    };
    timer = setInterval(advance, Math.max(40, Math.min(700, 6000 / passes)));
    toggle.textContent = "Pause";
    show();
  };
  show();
  return element(".player.row", toggle, slider, place, element("span.small", "Stronger colour is later; bars end blocks"));
}

function attemptCard(attempt, pattern) {
  const { denoising, transcript, finish } = attempt;
  const kind = outcome(attempt);
  const advantage = attempt.advantage && `advantage ${signed(attempt.advantage.toFixed(2))}`;
  const reward = `reward ${figure(attempt.reward)}`;
  const credit = [kind !== "scored" && reward, advantage];
  const fault = finish === "crashed" ? "! crashed" : "! verifier error";
  const top = element(
    ".row",
    badge(kind, { right: "✓ right", wrong: "✗ wrong", scored: reward, error: fault }[kind]),
    attempt.error == null && element("span.small.push", credit.filter(Boolean).join(" · ")),
  );
  let body = attempt.completion ? element("pre", marked(attempt.completion, pattern)) : element("p.small", "No text");
  if (transcript) body = messages(transcript, pattern);
  else if (denoising?.pieces && !pattern) body = canvas(denoising, attempt.passes);
  const facts = [
    count(attempt.length, "token"),
    denoising &&
      attempt.passes > 0 &&
      `${attempt.passes} pass${attempt.passes > 1 ? "es" : ""}, blocks of ${denoising.block_size}`,
    denoising?.approximations,
    Object.entries({ "rewards/": attempt.rewards, "": attempt.metrics, "shaping/": attempt.shaping }).flatMap(
      ([prefix, own]) => Object.entries(own ?? {}).map(([name, value]) => `${prefix}${name} ${figure(value)}`),
    ),
  ];
  return element(
    "article.attempt",
    top,
    attempt.error != null && element("pre.cause", marked(attempt.error, pattern)),
    body,
    Object.entries(attempt.artefacts ?? {}).map(([name, text]) => artefact(name, text, pattern)),
    element(
      "p.small",
      finish !== "stop" && [element("span.cause", `ended by ${finish.replaceAll("_", " ")}`), " · "],
      facts.flat().filter(Boolean).join(" · "),
    ),
  );
}
