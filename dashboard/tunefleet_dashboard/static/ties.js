// A run's difference to the best run, with its interval, as a table shows it.

const signed = (value) => `${value > 0 ? "+" : ""}${number(value)}`.replace(/^-/, "−");

const tieTag = () => element("span", { class: "tag tied", title: "The data cannot tell it from the best." }, "tied");

/** The differences that the bars span. A few hopeless runs do not squeeze the close runs into one pixel. */
function intervalScale(runs) {
  const intervals = runs.map((run) => run.interval).filter((interval) => interval?.some(Boolean));
  const reaches = intervals.map(([low, high]) => Math.max(-low, high)).sort((a, b) => a - b);
  const limit = 3 * reaches[Math.floor((reaches.length - 1) / 2)];
  const ends = intervals.flat().map((end) => Math.max(-limit, Math.min(limit, end)));
  return extent([0, ...ends], 0.06);
}

function intervalBar(run, [least, most]) {
  const at = (value) => Math.max(0, Math.min(100, (100 * (value - least)) / (most - least)));
  const [low, high] = run.interval.map(at);
  const isBeyond = run.difference < least || run.difference > most;
  return element(
    "span",
    { class: `interval ${run.tied ? "tied" : ""}`, "aria-hidden": "true" },
    element("i", { class: "zero", style: `left: ${at(0)}%` }),
    element("i", { class: "span", style: `left: ${low}%; width: ${high - low}%` }),
    element("i", { class: isBeyond ? "dot beyond" : "dot", style: `left: ${at(run.difference)}%` }),
  );
}

function intervalCell(run, scale) {
  if (!run.interval) return "";
  const [low, high] = run.interval;
  return [intervalBar(run, scale), (low || high) && element("small", {}, `${signed(low)} to ${signed(high)}`)].filter(
    Boolean,
  );
}

/** None if no run has an interval, as in a sweep that an earlier release stored. */
function differenceColumns(runs) {
  if (!runs.some((run) => run.interval)) return [];
  const scale = intervalScale(runs);
  return [
    figure(
      "vs. best",
      (run) => run.difference,
      (difference) => (difference == null ? "–" : signed(difference)),
    ),
    {
      title: "95% interval",
      value: (run) => run.interval?.[0],
      cell: (run) => intervalCell(run, scale),
      alsoShows: (run) => [run.interval, run.difference, scale],
    },
  ];
}

function seedColumns(runs) {
  if (!runs.some((run) => run.mean != null)) return [];
  const spread = (run) => (run.spread == null ? " (1 seed)" : ` ± ${number(run.spread)} (${run.seeds})`);
  const cell = (run) => (run.mean == null ? "–" : [number(run.mean), element("small", {}, spread(run))]);
  return [{ title: "seeds' mean", value: (run) => run.mean, cell, alsoShows: spread, numeric: true }];
}

/** What the columns above mean. `scored` is a sweep, or one of its evaluations. */
function legendOf(scored) {
  const hasSeeds = scored.runs.some((run) => run.mean != null);
  const metric = scored.compared_metric ?? objectiveOf(scored);
  const whose = hasSeeds ? "between the seeds' means of" : "in";
  return [
    hasSeeds && "After a mean come the seeds' standard deviation and their number.",
    scored.runs.some((run) => run.interval) &&
      `“vs. best” is the difference ${whose} ${metric}. A run is tied if the data cannot tell it from the best.`,
  ].filter(Boolean);
}
