// The table of runs. Its order, filter and ticks also decide which curves are drawn.

const MOST_ROWS = 500;

const ranking = { sweep: null, sortedBy: "#", descending: false, unticked: new Set(), rows: new Map() };

const cloneOf = (run) => `${run.start === "fresh" ? "" : `${run.start} `}clone of ${run.parent}`;

function progressCell(run) {
  const share = run.total_steps ? (100 * run.step) / run.total_steps : 0;
  const meter = element("span", { class: "meter" }, element("i", { style: `width: ${share}%; background: ${colour(run.id)}` }));
  return [meter, run.total_steps ? `${run.step}/${run.total_steps}` : "–"];
}

/** Each has a `value` to sort by, and a `cell` to show unless that is the value itself. */
function columnsOf(sweep) {
  const keys = [...new Set(sweep.runs.flatMap((run) => Object.keys(run.params)))];
  const figure = (title, value, format = number) => ({ title, value, cell: (run) => format(value(run)), numeric: true });
  const pareto = { title: "Pareto", value: (run) => !run.pareto, cell: (run) => (run.pareto ? "★" : "") };
  return [
    { title: "#", value: (run) => run.rank },
    { title: "run", value: (run) => run.id, cell: (run) => `${run.id}${run.parent ? ` (${cloneOf(run)})` : ""}` },
    { title: "state", value: (run) => run.state, cell: (run) => stateMark(run.state) },
    ...Object.keys(sweep.objective).map((metric) => figure(metric, (run) => run.scores[metric])),
    ...(Object.keys(sweep.objective).length > 1 ? [pareto] : []),
    ...keys.map((key) => ({ key, title: shortKey(key, keys), value: (run) => run.params[key], cell: (run) => plain(run.params[key]) })),
    { title: "step", value: (run) => run.step, cell: progressCell },
    ...("loss" in sweep.objective ? [] : [figure("loss", (run) => run.metrics.loss)]),
    figure("tok/s", (run) => run.throughput.tokens_per_second, (value) => number(value && Math.round(value))),
    figure("TFLOP/s", (run) => run.throughput.tflops_per_second, (value) => (value == null ? "–" : plain(Number(value.toPrecision(3))))),
    figure("memory", (run) => run.throughput.peak_memory, bytes),
    ...(isActive(sweep) ? [figure("left", (run) => run.seconds_left, duration)] : []),
  ];
}

/** Runs without the value come last, whichever way the rest are sorted. */
function compareBy(column) {
  return (one, other) => {
    const [a, b] = [column.value(one), column.value(other)];
    if (a == null || b == null) return (a == null) - (b == null) || one.rank - other.rank;
    const order = typeof a === "number" && typeof b === "number" ? a - b : plain(a).localeCompare(plain(b), "en", { numeric: true });
    return (ranking.descending ? -order : order) || one.rank - other.rank;
  };
}

function tick(runs, style) {
  const toggle = (event) => {
    event.stopPropagation();
    for (const run of runs) event.target.checked ? ranking.unticked.delete(run.id) : ranking.unticked.add(run.id);
    refresh();
  };
  const checked = runs.some((run) => !ranking.unticked.has(run.id));
  return element("input", { type: "checkbox", checked, style, onclick: toggle, "aria-label": "Draw the curves" });
}

function headerCell(column) {
  const name = column.key ?? column.title, isSorted = name === ranking.sortedBy;
  const sort = () => {
    Object.assign(ranking, { sortedBy: name, descending: isSorted && !ranking.descending });
    refresh();
  };
  const attributes = { class: column.numeric && "number", "aria-sort": isSorted && (ranking.descending ? "descending" : "ascending") };
  return element("th", attributes, element("button", { onclick: sort, title: name }, column.title));
}

function rowOf(sweep, run, columns) {
  if (!ranking.rows.has(run.id)) {
    const focus = (id) => () => [timeline, ...charts.map((chart) => chart.plot)].forEach((plot) => plot.focus(id));
    const open = (event) => (event.key ?? "Enter") === "Enter" && !event.target.closest("button") && openRun(run.id);
    const events = { onclick: open, onkeydown: open, onmouseenter: focus(run.id), onmouseleave: focus(null) };
    ranking.rows.set(run.id, element("tr", { "data-run": run.id, tabindex: 0, ...events }));
  }
  const row = ranking.rows.get(run.id);
  row.className = `${run.id === sweep.best ? "best" : ""} ${String(run.id) === place.get("run") ? "open" : ""}`;
  row.title = run.error ?? run.reason ?? "";
  fill(row, columns.map((column) => column.title), () => [null, ...columns, null].map((column) => element("td", { class: column?.numeric && "number" })));
  fill(row.firstChild, ranking.unticked.has(run.id), () => tick([run], `accent-color: ${colour(run.id)}`));
  columns.forEach((column, index) => {
    const value = column.value(run);
    fill(row.children[index + 1], [value, run.total_steps], () => (column.cell ? column.cell(run) : String(value)));
  });
  fill(row.lastChild, [sweep.name, steerable(run)], () => element("div", { class: "actions" }, runActions(sweep, run).slice(0, 2)));
  return row;
}

/** Returns the runs whose curves are to be drawn. */
function updateRanking(sweep) {
  if (ranking.sweep !== sweep.id) Object.assign(ranking, { sweep: sweep.id, unticked: new Set(), rows: new Map() });
  const columns = columnsOf(sweep), words = $("filter").value.toLowerCase().split(/\s+/);
  const sorting = columns.find((column) => (column.key ?? column.title) === ranking.sortedBy) ?? columns[0];
  const runs = sweep.runs
    .filter((run) => words.every((word) => !word || `${run.id} ${run.state} ${label(run)}`.toLowerCase().includes(word)))
    .sort(compareBy(sorting));
  const drawn = runs.filter((run) => !ranking.unticked.has(run.id)), table = $("ranking");
  const header = [columns.map((column) => column.title), ranking.sortedBy, ranking.descending, runs.map((run) => run.id).sort(), !drawn.length];
  fill(table.tHead, [sweep.id, header], () => element("tr", {}, element("th", {}, tick(runs)), columns.map(headerCell), element("th")));
  const rows = runs.slice(0, MOST_ROWS).map((run) => rowOf(sweep, run, columns));
  fill(table.tBodies[0], [sweep.id, rows.map((row) => row.dataset.run)], () => rows);
  $("shown").textContent = [
    rows.length < sweep.runs.length && `${rows.length} of ${number(sweep.runs.length)} runs are listed.`,
    drawn.length > MOST_CURVES && `The first ${MOST_CURVES} are drawn.`,
  ].filter(Boolean).join(" ");
  return drawn.slice(0, MOST_CURVES).sort((one, other) => one.id - other.id);
}
