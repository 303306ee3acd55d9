// One run, beside the sweep: its configuration, values, log and samples.

let openTab = "Configuration";

function openRun(id) {
  location.hash = place.link($("sweep").dataset.name, id);
}

/** The values that a configuration sets, under dotted keys. */
function flatten(tree, prefix = "") {
  return Object.entries(tree).flatMap(([key, value]) => {
    const isBlock = value && typeof value === "object", isOwn = /^(args|lora)\./.test(prefix);
    if (isOwn) return [[prefix + key, value]];
    if (value == null || value === false) return [];
    if (isBlock && (value.call || value.upload)) return [[prefix + key, value.call ?? value.name]];
    return isBlock ? flatten(value, `${prefix}${key}.`) : [[prefix + key, value]];
  });
}

const definitions = (pairs, marked = {}) =>
  element("dl", {}, pairs.flatMap(([key, text]) => [element("dt", {}, key), element("dd", { class: key in marked && "differs" }, text)]));

function drawSamples(samples) {
  if (!samples.length) return element("p", { class: "muted" }, "A run generates samples when its spec has metrics.");
  return samples.toSorted((one, other) => other.step - one.step).slice(0, 200).map((sample) => {
    const parts = ["step", "prompt", "prediction", "reference"].filter((part) => sample[part] != null);
    return element("div", { class: "sample" }, definitions(parts.map((part) => [part, String(sample[part])]), { prediction: true }));
  });
}

/** For each tab, how to get its data and how to draw that. */
const TABS = {
  Configuration: [source.config, (config, run) => definitions(flatten(config).map(([key, value]) => [key, plain(value)]), run.params)],
  Values: [null, (metrics) => definitions(Object.entries(metrics).sort().map(([name, value]) => [name, number(value)]))],
  Log: [source.log, (log) => element("pre", {}, log || "Nothing has been printed yet.")],
  Samples: [source.samples, drawSamples],
};

async function updateDetails(sweep) {
  const run = sweep?.runs.find((each) => String(each.id) === place.get("run"));
  $("details").hidden = !run;
  if (!run) return;
  fill($("run-title"), [run.id, run.state, run.params, run.worker, run.starts_from], () => [
    element("h1", {}, `Run ${run.id}`, stateMark(run.state)),
    element("div", { class: "muted" }, label(run), run.parent && ` · ${cloneOf(run)}`,
      run.starts_from && ` · from run ${run.starts_from.run} of ${run.starts_from.sweep}`, run.worker && ` · on ${run.worker}`),
  ]);
  fill($("run-actions"), [sweep.name, steerable(run)], () => runActions(sweep, run));
  fill($("run-notices"), [run.error, run.reason, run.state], () => [
    run.error && notice(run.error, "error"),
    run.reason && notice(`${run.state}: ${run.reason}`),
  ]);
  const choose = (name) => () => ((openTab = name), refresh());
  fill($("tabs"), openTab, () =>
    Object.keys(TABS).map((name) => element("button", { role: "tab", "aria-selected": String(name === openTab), onclick: choose(name) }, name)));
  await updateTab(sweep, run, openTab);
}

async function updateTab(sweep, run, name) {
  const [load, draw] = TABS[name], node = $("tab"), subject = [sweep.id, run.id, name];
  const stamp = JSON.stringify([subject, run.metrics, run.state, name === "Log" && run.worker && Date.now()]);
  if (node.dataset.stamp === stamp) return;
  const data = load ? await load(sweep.name, run.id) : valuesOf(run);
  const isNew = node.dataset.subject !== JSON.stringify(subject);
  const atEnd = node.scrollHeight - node.scrollTop - node.clientHeight < 20;
  Object.assign(node.dataset, { stamp, subject: JSON.stringify(subject) });
  fill(node, [subject, data], () => draw(data, run));
  if (name === "Log" ? isNew || atEnd : isNew) node.scrollTop = name === "Log" ? node.scrollHeight : 0;
}
