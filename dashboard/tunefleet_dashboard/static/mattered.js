// What mattered: each parameter's importance, and the score against each value.

const MOST_POINTS = 2000;

/** By the key that each plots. */
const scatters = new Map();

/** Which runs the importances were last asked for, and when they may be asked for again. */
let importanceRequest = {};

function resetMattered() {
  importanceRequest = {};
  scatters.clear();
  $("importance").replaceChildren(remark("Working out the importances…"));
  for (const id of ["scatters", "scatter-legend"]) fill($(id), null, () => []);
}

function shareLine(name, share, kind) {
  return [
    element("span", { class: kind }, name),
    element("span", { class: `share ${kind}` }, element("i", { style: `width: ${100 * share}%` })),
    element("span", { class: `number ${kind}` }, `${Math.round(100 * share)}%`),
  ];
}

function drawImportance(sweep, { metric, basis, configurations, shares, notes, refusal }) {
  if (refusal) return [remark(refusal), caveats(notes)];
  const keys = paramKeys(sweep.runs);
  const short = (parameter) => parameter.replace(/[^ ]+/g, (key) => shortKey(key, keys));
  const rest = Math.max(0, 1 - shares.reduce((sum, share) => sum + share.importance, 0));
  const lines = [
    ...shares.flatMap((share) => shareLine(short(share.parameter), share.importance, "")),
    ...shareLine("interactions and noise", rest, "muted"),
  ];
  const outcome = basis === "rank" ? `places by ${metric}` : metric;
  const meaning = `Each bar is the share of the variance in ${number(configurations)} configurations' ${outcome}`;
  return [
    element("div", { class: "shares" }, lines),
    caveats([`${meaning} that a parameter explains alone, over the values that were tried.`, ...notes]),
  ];
}

/** A fit takes the controller seconds. So the page goes on meanwhile, and pauses before it asks again. */
async function updateImportance(sweep) {
  const node = $("importance");
  const stamp = JSON.stringify(sweep.runs.map((run) => isActive(run) || [run.id, run.state, run.score, run.tied]));
  if (importanceRequest.stamp === stamp || performance.now() < importanceRequest.notBefore) return;
  const began = performance.now();
  const request = { stamp, notBefore: Infinity };
  importanceRequest = request;
  let content;
  try {
    content = drawImportance(sweep, await source.importance(sweep));
    request.notBefore = began + Math.min(30_000, 10 * (performance.now() - began));
  } catch (error) {
    content = [notice(`The importances could not be had. ${error.message}`, "error")];
    Object.assign(request, { stamp: null, notBefore: performance.now() + 10_000 });
  }
  if (importanceRequest === request) node.replaceChildren(...content.filter(Boolean));
}

function updateScatters(sweep, keys) {
  const hasPoint = (run) => run.state === "diverged" || (run.score != null && run.step > 0 && run.state !== "failed");
  const passed = filtered(sweep.runs, $("filter").value).filter((run) => !run.is_baseline && hasPoint(run));
  const baselines = sweep.runs.filter((run) => run.is_baseline && run.state === "completed");
  const runs = passed.toSorted((one, other) => one.rank - other.rank).slice(0, MOST_POINTS);
  const points = [...runs, ...baselines].map((run) => [run.id, run.score, run.step, run.state, run.tied]);
  if (!changed($("scatter-legend"), [sweep.id, sweep.best, keys, points, document.documentElement.className])) return;
  const plotted = runs.length ? keys : [];
  for (const key of plotted) {
    if (!scatters.has(key)) scatters.set(key, new Scatter(element("div", { class: "scatter" })));
  }
  fill($("scatters"), plotted, () => plotted.map((key) => scatters.get(key).node));
  for (const key of plotted) scatters.get(key).showScores(sweep, runs, baselines, key);
  $("scatter-legend").replaceChildren(...(runs.length ? scatterLegend(sweep, runs, passed.length) : []));
}

function scatterLegend(sweep, runs, passed) {
  const kinds = new Set(runs.map((run) => kindOfPoint(sweep, run)));
  const wordsFor = (kind, text) => (kind === "early" && !sweep.trains ? "has not answered all prompts" : text);
  const entries = Object.entries(POINT_KINDS)
    .filter(([kind]) => kinds.has(kind))
    .map(([kind, [colourName, sign, text]]) =>
      element("span", {}, element("b", { style: `color: var(${colourName})` }, sign), ` ${wordsFor(kind, text)}`),
    );
  const notes = [
    runs.some(farOutTest(runs, sweep.objective[objectiveOf(sweep)])) && "A triangle is off the chart.",
    runs.length < passed && `The best ${number(MOST_POINTS)} runs are drawn.`,
  ].filter(Boolean);
  return [
    element("span", {}, `${objectiveOf(sweep)} against each value:`),
    ...entries.reverse(),
    ...notes.map((note) => element("span", {}, note)),
  ];
}

function updateMattered(sweep) {
  const hasSeeds = sweep.runs.some((run) => run.configuration != null);
  const runs = sweep.runs.filter((run) => !run.is_baseline);
  const keys = paramKeys(runs).filter((key) => !(hasSeeds && key === "args.seed"));
  $("mattered").hidden = !keys.length || runs.every((run) => run.score == null);
  if (!isNearView($("mattered"))) return;
  updateScatters(sweep, keys);
  updateImportance(sweep);
}
