// The kept scores of `tunefleet evaluate`: a table for each evaluation, the latest first.

const isTiming = (metric) => /(runtime|_per_second|_time)$/.test(metric);

/** A run may have been deleted since. In a sweep that trains, only a baseline is scored at step 0. */
function isBaselineIn(sweep, scored) {
  return sweep.runs.find((run) => run.id === scored.id)?.is_baseline ?? (sweep.trains && scored.step === 0);
}

function evaluatedRunCell(sweep, evaluation, scored) {
  const run = sweep.runs.find((each) => each.id === scored.id);
  const first = evaluation.runs.find((each) => !isBaselineIn(sweep, each));
  const isBest = scored === first && scored.metrics[objectiveOf(evaluation)] != null;
  return [
    run ? element("a", { href: place.link(sweep, scored.id) }, String(scored.id)) : `${scored.id} (deleted)`,
    isBest && evaluation.runs.length > 1 && element("span", { class: "tag" }, "best here"),
    !isBest && scored.tied && tieTag(),
  ];
}

function evaluationColumns(sweep, evaluation) {
  const objectives = Object.keys(evaluation.objective);
  const logged = new Set(evaluation.runs.flatMap((scored) => Object.keys(scored.metrics)));
  const others = [...logged].filter((name) => isEvaluated(name) && !isTiming(name) && !objectives.includes(name));
  const metricColumn = (metric) => figure(metric, (scored) => scored.metrics[metric]);
  const labels = new Map(sweep.runs.map((run) => [run.id, label(run)]));
  return [
    { title: "run", cell: (scored) => evaluatedRunCell(sweep, evaluation, scored) },
    ...objectives.map(metricColumn),
    ...differenceColumns(evaluation.runs),
    { title: "values", cell: (scored) => element("span", { title: labels.get(scored.id) }, labels.get(scored.id)) },
    ...(sweep.trains ? [figure("step", (scored) => (isBaselineIn(sweep, scored) ? null : scored.step))] : []),
    ...others.sort().map(metricColumn),
  ];
}

function evaluationTable(sweep, evaluation) {
  const columns = evaluationColumns(sweep, evaluation);
  const line = (tag, content) =>
    element(
      "tr",
      {},
      columns.map((column) => element(tag, { class: column.numeric && "number" }, content(column))),
    );
  const head = line("th", (column) => column.title);
  const rows = evaluation.runs.map((scored) => line("td", (column) => column.cell(scored)));
  const legend = legendOf(evaluation);
  if (legend.length) legend.push("The intervals are of these models, and leave out the spread between seeds.");
  const failed = evaluation.runs.filter((scored) => scored.error);
  return element(
    "div",
    { class: "evaluation" },
    element("h3", {}, evaluation.data, element("small", {}, new Date(1000 * evaluation.at).toLocaleString())),
    element("div", { class: "scrolls" }, element("table", {}, element("thead", {}, head), element("tbody", {}, rows))),
    failed.map((scored) => notice(`Run ${scored.id}: ${scored.error}`, "error")),
    element("p", { class: "legend" }, legend.join(" ")),
  );
}

function updateEvaluations(sweep) {
  const { evaluations = [] } = sweep;
  $("evaluations-card").hidden = !evaluations.length;
  fill($("evaluations"), [sweep.id, sweep.name, evaluations, evaluations.length && sweep.runs.map(label)], () =>
    evaluations.toReversed().map((evaluation) => evaluationTable(sweep, evaluation)),
  );
}
