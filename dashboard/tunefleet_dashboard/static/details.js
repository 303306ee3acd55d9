// One run, beside the sweep: its configuration, values, log and samples.

let openTab = "Configuration";

/** With null, it closes the one that is open. */
function openRun(id) {
  location.hash = place.link(openSweep, id);
  if (id) $("details").focus({ preventScroll: true }); // If it shows this run already, no update would move the focus.
}

/** A function's `kwargs`, and the arguments that it holds as a partial, under the keys that set them. */
const parametersOf = ({ bound, kwargs }, key) =>
  Object.entries({ ...bound, ...kwargs }).map(([name, value]) => [`${key}.kwargs.${name}`, value]);

/** The values that a configuration sets, under dotted keys. */
function flatten(tree, prefix = "") {
  return Object.entries(tree).flatMap(([key, value]) => {
    const isBlock = value && typeof value === "object";
    const isOwn = /^(args|lora|metrics\.generation)\./.test(prefix);
    if (isOwn) return [[prefix + key, value]];
    if (value == null || value === false) return [];
    if (isBlock && value.upload) return [[prefix + key, value.name]];
    if (isBlock && value.call) return [[prefix + key, value.call], ...parametersOf(value, prefix + key)];
    return isBlock ? flatten(value, `${prefix}${key}.`) : [[prefix + key, value]];
  });
}

const definitions = (pairs, marked = {}) =>
  element(
    "dl",
    {},
    pairs.flatMap(([key, text]) => [
      element("dt", {}, key),
      element("dd", { class: key in marked && "differs" }, text),
    ]),
  );

const remark = (text) => element("p", { class: "muted" }, text);

function whyNoSamples(config, run) {
  if (!config.metrics) return "A run generates samples when its spec has metrics.";
  if (isActive(run)) return "The first samples come with the run's next evaluation.";
  return `The run ended before it generated any samples. Its state is: ${run.state}.`;
}

function drawSamples([samples, config], run, sweep) {
  if (!samples.length) return remark(whyNoSamples(config, run));
  const shown = [...(sweep.trains && !run.is_baseline ? ["step"] : []), "prompt", "prediction", "reference"];
  return samples
    .toSorted((one, other) => other.step - one.step)
    .slice(0, 200)
    .map((sample) => {
      const parts = shown.filter((part) => sample[part] != null);
      return element(
        "div",
        { class: "sample" },
        definitions(
          parts.map((part) => [part, String(sample[part])]),
          { prediction: true },
        ),
      );
    });
}

function drawValues([values, evaluatedAt], run) {
  const pairs = Object.entries(values)
    .sort()
    .map(([name, value]) => [name, number(value)]);
  if (!pairs.length) return remark(isActive(run) ? "Nothing has been logged yet." : "The run logged nothing.");
  return [
    evaluatedAt != null &&
      remark(`The eval_ values were measured at step ${evaluatedAt}, and not at the run's latest.`),
    definitions(pairs),
  ];
}

function drawLog(log, run) {
  if (log) return element("pre", {}, log);
  return remark(isActive(run) ? "Nothing has been printed yet." : "The run printed nothing.");
}

/** For each tab, how to get its data and how to draw that. */
const TABS = {
  Configuration: {
    load: (sweep, run) => source.config(sweep, run.id),
    draw: (config, run) =>
      definitions(
        flatten(config).map(([key, value]) => [key, plain(value)]),
        run.params,
      ),
  },
  Values: { load: (_, run) => [valuesOf(run), earlierEvaluation(run)], draw: drawValues },
  Log: { load: (sweep, run) => source.log(sweep, run.id), draw: drawLog },
  Samples: {
    load: (sweep, run) => Promise.all([source.samples(sweep, run.id), source.config(sweep, run.id)]),
    draw: drawSamples,
  },
};

function tabButton(name) {
  const onclick = () => {
    openTab = name;
    refresh();
  };
  const onkeydown = ({ key, target }) => {
    const neighbour = { ArrowLeft: target.previousSibling, ArrowRight: target.nextSibling }[key];
    neighbour?.focus();
    neighbour?.click();
  };
  return element("button", { role: "tab", onclick, onkeydown }, name);
}

/** The keyboard's focus goes into the panel when it opens, and back to the run's row when it closes. */
function showPanel(run) {
  const panel = $("details");
  const shown = panel.hidden ? null : Number(panel.dataset.run);
  const hadFocus = panel.contains(document.activeElement);
  const isFromRanking = $("ranking").contains(document.activeElement);
  panel.hidden = !run;
  panel.dataset.run = run?.id;
  if (run && run.id !== shown) panel.focus({ preventScroll: true });
  // The panel makes the page narrower, and so longer.
  if (run && !shown && isFromRanking) ranking.rows.get(run.id)?.scrollIntoView({ block: "nearest" });
  if (!run && hadFocus) ranking.rows.get(shown)?.focus({ preventScroll: true });
}

async function updateDetails(sweep) {
  const run = sweep?.runs.find((each) => String(each.id) === place.get("run"));
  showPanel(run);
  if (!run) return;
  const notes = [
    label(run),
    run.parent && cloneOf(run),
    run.starts_from && `from run ${run.starts_from.run} of ${run.starts_from.sweep}`,
  ];
  fill($("run-title"), [run.id, run.state], () =>
    element("h1", {}, `Run ${run.id}`, stateMark(run.state, stateOf(run))),
  );
  const workers = run.workers.join(", ") || run.worker;
  fill($("run-label"), [notes, workers], () => [...notes, workers && `on ${workers}`].filter(Boolean).join(" · "));
  showActions($("run-actions"), [...runActions(sweep, run), scoring(sweep, run), deletion(sweep, run)]);
  fill($("run-notices"), [run.error, run.reason, run.state, run.is_freed], () => [
    run.error && notice(run.error, "error"),
    run.reason && notice(`${stateOf(run)}: ${run.reason}`),
    run.is_freed && notice("Its checkpoint and models have been freed by tunefleet gc."),
  ]);
  const isComparable = source.hasAnswers(run) && runsWithAnswers(sweep).length > 1;
  fill($("run-results"), [sweep.id, sweep.name, run.id, Boolean(run.model), isComparable], () => [
    run.model && exportLine(sweep, run),
    isComparable && element("button", { onclick: () => compareWithBest(openSweep, run) }, "Compare its answers"),
  ]);
  for (const button of $("tabs").children) button.ariaSelected = String(button.textContent === openTab);
  await updateTab(sweep, run, openTab);
}

async function updateTab(sweep, run, name) {
  const node = $("tab");
  const subject = JSON.stringify([sweep.id, run.id, name]);
  const stamp = JSON.stringify([subject, run.metrics, run.step, run.state, name === "Log" && run.worker && Date.now()]);
  if (node.dataset.stamp === stamp) return;
  const data = await TABS[name].load(sweep, run);
  const isNew = node.dataset.subject !== subject;
  const isBeingCopied = !getSelection().isCollapsed && node.contains(getSelection().anchorNode);
  if (isBeingCopied && !isNew) return;
  const atEnd = node.scrollHeight - node.scrollTop - node.clientHeight < 20;
  Object.assign(node.dataset, { stamp, subject });
  fill(node, [subject, data, run.state], () => TABS[name].draw(data, run, sweep));
  if (name === "Log" && (isNew || atEnd)) node.scrollTop = node.scrollHeight;
  else if (isNew) node.scrollTop = 0;
}

$("tabs").append(...Object.keys(TABS).map(tabButton));
$("close").addEventListener("click", () => openRun(null));
document.addEventListener("keydown", (event) => {
  const isForAnother = $("dialog").open || event.target === $("filter");
  if (event.key === "Escape" && !isForAnother && !$("details").hidden) openRun(null);
});
