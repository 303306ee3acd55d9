// Two runs' answers to the same eval rows, side by side. The rows on which they differ most come first.

const ROWS_PER_PAGE = 10;

/** What the user has chosen for the open sweep, and the two runs' answers that are shown. */
const comparison = {};

function resetComparison() {
  Object.assign(comparison, { chosen: null, metric: null, page: 0, loaded: null, request: null });
  $("answer-rows").replaceChildren();
}

/** By rank, except that the best run comes before a baseline that beats it. */
const runsWithAnswers = (sweep) =>
  sweep.runs
    .filter((run) => source.hasAnswers(run))
    .sort((one, other) => (other.id === sweep.best) - (one.id === sweep.best) || one.rank - other.rank);

/** The best run, and the next that differs from it in more than its seed. */
function defaultPair([first, ...others]) {
  const rival = others.find((run) => run.configuration == null || run.configuration !== first.configuration);
  return [first.id, (rival ?? others[0]).id];
}

/** Once the user has chosen anything, the rows no longer follow the ranking and new evaluations by themselves. */
function chooseComparison(change) {
  Object.assign(comparison, { chosen: comparison.chosen ?? comparison.request?.ids, page: 0 }, change);
  refresh();
}

function compareWithBest(sweep, run) {
  const [first, second] = defaultPair(runsWithAnswers(sweep));
  chooseComparison({ chosen: [first, run.id === first ? second : run.id] });
  openRun(null); // In a report or a narrow window, the run's panel would cover the answers.
  $("answers").scrollIntoView();
  $("second-run").focus({ preventScroll: true });
}

/** The places in the answers' lists. A row without a score comes last, and among equals, differing texts come first. */
function byDifference([one, other], metric) {
  const difference = (index) => {
    const [a, b] = [one, other].map((answers) => answers.scores[metric]?.[index]);
    return a == null || b == null ? -1 : Math.abs(a - b);
  };
  const textsDiffer = (index) => {
    const [a, b] = [one, other].map((answers) => answers.texts?.[index]);
    return a != null && b != null && a !== b;
  };
  return one.rows
    .map((_, index) => ({ index, difference: difference(index), textsDiffer: textsDiffer(index) }))
    .sort((a, b) => b.difference - a.difference || b.textsDiffer - a.textsDiffer)
    .map((row) => row.index);
}

const passage = (title, text) => [element("dt", {}, title), element("dd", {}, text)];

function answerRow(sweep, { ids, pair }, metric, index) {
  const [one, other] = pair;
  const samePrompt = one.prompts[index] === other.prompts[index];
  const side = (answers, which) => {
    const [score, text] = [answers.scores[metric]?.[index], answers.texts?.[index]];
    const isUnanswered = !sweep.trains && text == null;
    const run = sweep.runs.find((each) => each.id === ids[which]);
    return element(
      "div",
      { class: "answer", style: `border-color: ${colour(ids[which])}` },
      element("b", {}, `Run ${ids[which]}`),
      run?.is_baseline && baselineTag(run),
      metric && !isUnanswered && element("small", {}, `${metric} ${number(score)}`),
      !samePrompt && element("p", { class: "muted" }, answers.prompts[index]),
      isUnanswered && element("p", {}, element("i", { class: "muted" }, "It has not answered this prompt.")),
      text != null && element("p", {}, text || element("i", { class: "muted" }, "It generated no text.")),
    );
  };
  const shared = [
    ...(samePrompt && one.prompts[index] ? passage("prompt", one.prompts[index]) : []),
    ...(one.references[index] ? passage("reference", one.references[index]) : []),
  ];
  const heading = element("small", {}, `Row ${number(one.rows[index] + 1)}`);
  return element("article", {}, heading, element("dl", {}, shared), pair.map(side));
}

function whoIsHigher({ ids, pair: [one, other] }, metric) {
  const scores = one.scores[metric].map((score, index) => [score, other.scores[metric][index]]);
  const scored = scores.filter(([a, b]) => a != null && b != null);
  const [first, second] = [scored.filter(([a, b]) => a > b), scored.filter(([a, b]) => a < b)];
  return (
    `Run ${ids[0]} has the higher ${metric} on ${number(first.length)} of ${number(scored.length)} scored rows, ` +
    `and run ${ids[1]} on ${number(second.length)}.`
  );
}

function howVaried(sweep, [one, other]) {
  if (!one.texts && !other.texts) return "A run generates texts when its spec has metrics.";
  if (!one.texts || !other.texts) return "Only one of them generates texts.";
  const distinct = (texts) => number(new Set(texts.filter((text) => text != null)).size);
  const prompts = sweep.trains ? ` for ${distinct(one.prompts)} prompts` : "";
  return `They gave ${distinct(one.texts)} and ${distinct(other.texts)} different texts${prompts}.`;
}

function howFar(sweep, { ids, pair: [one, other] }) {
  if (one.step === other.step) return null;
  if (!sweep.trains)
    return `Run ${ids[0]} has answered ${number(one.step)} prompts, and run ${ids[1]} has answered ${number(other.step)}.`;
  const hasBaseline = sweep.runs.some((run) => run.is_baseline && ids.includes(run.id));
  if (hasBaseline) return null;
  return `Run ${ids[0]} answered at step ${one.step}, and run ${ids[1]} at step ${other.step}.`;
}

/** Nothing is counted on a report's excerpt, since its rows were chosen for their differences. */
function comparisonNotes(sweep, loaded, metric) {
  const [one] = loaded.pair;
  const excerpt =
    `This report holds ${one.rows.length} of the ${number(one.total)} rows: those on which the leading runs ` +
    "differ most from the best. The dashboard has them all.";
  const counts = () => [metric && whoIsHigher(loaded, metric), howVaried(sweep, loaded.pair)];
  return [howFar(sweep, loaded), ...(one.rows.length < one.total ? [excerpt] : counts())];
}

function whyNotComparable({ ids, pair, problem }) {
  if (problem) return problem;
  if (ids[0] === ids[1]) return "Choose two different runs.";
  const [one, other] = pair;
  if (one.rows_key === other.rows_key && one.total === other.total) return null;
  return `Runs ${ids[0]} and ${ids[1]} were evaluated on different rows, so their answers cannot be paired.`;
}

function setOptions(select, options, value) {
  fill(select, options, () => options.map(([each, text]) => element("option", { value: each }, text)));
  if (select.value !== String(value)) select.value = value;
}

function drawComparison(sweep) {
  const { loaded } = comparison;
  const problem = whyNotComparable(loaded);
  const metrics = problem ? [] : Object.keys(loaded.pair[0].scores).filter((name) => name in loaded.pair[1].scores);
  const preferred = [comparison.metric, sweep.compared_metric, objectiveOf(sweep), ...metrics.sort()];
  const metric = preferred.find((name) => metrics.includes(name));
  const options = metrics.map((name) => [name, name]);
  setOptions($("answer-order"), options, metric);
  $("answer-order").parentNode.hidden = !metric;
  $("pager").hidden = Boolean(problem);
  fill($("answer-rows"), [loaded.serial, metric, comparison.page], () => {
    if (problem) return remark(problem);
    const order = byDifference(loaded.pair, metric);
    const first = comparison.page * ROWS_PER_PAGE;
    const shown = order.slice(first, first + ROWS_PER_PAGE);
    $("page-range").textContent = `${number(first + 1)}–${number(first + shown.length)} of ${number(order.length)}`;
    $("previous-rows").ariaDisabled = String(first === 0);
    $("next-rows").ariaDisabled = String(first + ROWS_PER_PAGE >= order.length);
    const notes = comparisonNotes(sweep, loaded, metric).filter(Boolean).join(" ");
    return [remark(notes), ...shown.map((index) => answerRow(sweep, loaded, metric, index))];
  });
}

let requestsForAnswers = 0;

/** The rest of the page does not wait for it, since many long rows take a while. */
async function loadComparison(sweep, ids, stamp) {
  const request = { ids, stamp, serial: ++requestsForAnswers };
  comparison.request = request;
  try {
    request.pair = await Promise.all(ids.map((id) => source.answers(sweep, id)));
  } catch (error) {
    request.problem = error.message;
  }
  if (comparison.request !== request) return;
  Object.assign(comparison, { loaded: request, page: 0 });
  refresh();
}

function updateComparison(sweep) {
  const runs = runsWithAnswers(sweep);
  $("answers").hidden = runs.length < 2;
  if (!isNearView($("answers"))) return;
  const byId = new Map(runs.map((run) => [run.id, run]));
  if (!comparison.chosen?.every((id) => byId.has(id))) comparison.chosen = null;
  const { chosen, request, loaded } = comparison;
  const isHeld = chosen || $("answers").matches(":hover") || request !== loaded;
  const ids = chosen ?? (isHeld && request?.ids.every((id) => byId.has(id)) ? request.ids : defaultPair(runs));
  const stamp = JSON.stringify(ids.map((id) => byId.get(id).predictions));
  if (String(request?.ids) !== String(ids) || (request.stamp !== stamp && !isHeld)) loadComparison(sweep, ids, stamp);
  $("reload-answers").hidden = comparison.request.stamp === stamp && !comparison.request.problem;
  $("answers").ariaBusy = String(comparison.request !== loaded);
  const options = runs.map((run) => [run.id, `Run ${run.id}  ${label(run)}`.slice(0, 80)]);
  setOptions($("first-run"), options, ids[0]);
  setOptions($("second-run"), options, ids[1]);
  const left = sweep.runs.filter((run) => run.predictions).length - runs.length;
  const kinds = runs.some((run) => run.is_baseline) ? "runs and baselines" : "runs";
  $("answers-left-out").textContent =
    left > 0 ? `This report holds the answers of ${runs.length} leading ${kinds}.` : "";
  if (loaded) drawComparison(sweep);
}

for (const id of ["first-run", "second-run"]) {
  $(id).addEventListener("change", () =>
    chooseComparison({ chosen: [Number($("first-run").value), Number($("second-run").value)] }),
  );
}
$("answer-order").addEventListener("change", () => chooseComparison({ metric: $("answer-order").value }));
$("reload-answers").addEventListener("click", () => chooseComparison({ request: null }));
for (const [id, step] of Object.entries({ "previous-rows": -1, "next-rows": 1 })) {
  $(id).addEventListener("click", () => {
    if ($(id).ariaDisabled === "true") return;
    chooseComparison({ page: comparison.page + step });
    drawComparison(openSweep); // At once, so that a quick second click finds the buttons as they should be.
    if ($("answers").getBoundingClientRect().top < 0) $("answers").scrollIntoView();
  });
}
