// The table of runs. Its order, filter and ticks also decide which curves are drawn.

const MOST_ROWS = 500;

/** What the user has chosen for the open sweep, and its rows by their runs' ids. */
const ranking = {};

function resetRanking() {
  Object.assign(ranking, { sortedBy: "#", descending: false, unticked: new Set(), rows: new Map(), view: null });
  $("filter").value = "";
  $("ranking").tBodies[0].replaceChildren();
}

/** The keys of the values in which the runs differ. A baseline's kind is shown as a tag instead. */
const paramKeys = (runs) =>
  [...new Set(runs.flatMap((run) => Object.keys(run.params)))].filter((key) => key !== "baseline");

const baselineTag = (run) =>
  element(
    "span",
    { class: "tag baseline", title: "A baseline is not trained, and is never the best." },
    `${run.params.baseline} baseline`,
  );

function progressCell(sweep, run) {
  if (isScoredAtOnce(sweep, run)) return "–";
  const share = run.total_steps ? (100 * run.step) / run.total_steps : 0;
  const meter = element(
    "span",
    { class: "meter" },
    element("i", { style: `width: ${share}%; background: ${colour(run.id)}` }),
  );
  const selected = run.selected_step != null && element("small", {}, ` (best ${run.selected_step})`);
  return [meter, run.total_steps ? `${run.step}/${run.total_steps}` : "–", selected];
}

function standingOf(sweep, run) {
  if (run.id === sweep.best) return "best";
  return run.id === sweep.leader ? "leads" : null;
}

function runCell(sweep, run) {
  const standing = standingOf(sweep, run);
  return [
    run.parent ? `${run.id} (${cloneOf(run)})` : String(run.id),
    standing && element("span", { class: "tag" }, standing),
    run.is_baseline && baselineTag(run),
    run.tied && run.id !== sweep.best && tieTag(),
  ];
}

function figure(title, value, format = number) {
  return { title, value, cell: (run) => format(value(run)), numeric: true };
}

const wholeNumber = (value) => number(value && Math.round(value));
const threeDigits = (value) => (value == null ? "–" : plain(Number(value.toPrecision(3))));

/** Null for a run whose latest score is on all of the eval rows. */
function partialScore(run) {
  if (!hasOnlyPartialScore(run)) return null;
  const title = `A partial score, on only ${run.partial_rows} of the eval rows`;
  return element("span", { class: "muted", title }, `~${number(run.partial_score)} (${run.partial_rows} rows)`);
}

function objectiveColumns(sweep) {
  const metrics = Object.keys(sweep.objective);
  const columns = metrics.map((metric) => figure(metric, (run) => trusted(run, metric, run.scores[metric])));
  columns[0].cell = (run) => partialScore(run) ?? number(columns[0].value(run));
  columns[0].alsoShows = (run) => [run.partial_score, run.partial_rows];
  // While runs train, their scores lag and catch up all the time, and the column must not come and go with that.
  const mayLag = (run) => run.evaluated_step != null && (isActive(run) || earlierEvaluation(run) != null);
  if (sweep.trains && metrics.some(isEvaluated) && sweep.runs.some((run) => !run.is_baseline && mayLag(run))) {
    columns.push(figure("at step", earlierEvaluation, (step) => (step == null ? "" : number(step))));
  }
  columns.push(...seedColumns(sweep.runs), ...differenceColumns(sweep.runs));
  if (metrics.length > 1) {
    columns.push({ title: "Pareto", value: (run) => !run.pareto, cell: (run) => (run.pareto ? "★" : "") });
  }
  return columns;
}

function trainingColumns(sweep) {
  if (!sweep.trains) return [];
  return [
    ...("loss" in sweep.objective ? [] : [figure("loss", (run) => valuesOf(run).loss)]),
    figure("tok/s", (run) => run.throughput.tokens_per_second, wholeNumber),
    figure("TFLOP/s", (run) => run.throughput.tflops_per_second, threeDigits),
    figure("memory", (run) => run.throughput.peak_memory, bytes),
  ];
}

/** Each has a `value` to sort by, and a `cell` to show. `alsoShows` gives what else the cell depends on. */
function columnsOf(sweep) {
  const keys = paramKeys(sweep.runs);
  const hasDevicesColumn = !keys.includes("devices_per_run") && sweep.runs.some((run) => run.devices > 1);
  return [
    { title: "#", value: (run) => run.rank, cell: (run) => String(run.rank) },
    { title: "run", value: (run) => run.id, cell: (run) => runCell(sweep, run) },
    { title: "state", value: stateOf, cell: (run) => stateMark(run.state, stateOf(run)) },
    ...objectiveColumns(sweep),
    ...keys.map((key) => ({
      key,
      title: shortKey(key, keys),
      value: (run) => run.params[key],
      cell: (run) => plain(run.params[key]),
    })),
    ...(hasDevicesColumn ? [figure("devices", (run) => run.devices)] : []),
    {
      title: sweep.trains ? "step" : "prompts",
      value: (run) => run.step,
      cell: (run) => progressCell(sweep, run),
      alsoShows: (run) => run.selected_step,
    },
    ...trainingColumns(sweep),
    ...(isActive(sweep) ? [figure("left", (run) => run.seconds_left, duration)] : []),
  ];
}

const nameOf = (column) => column.key ?? column.title;

/** Runs without the value come last, whichever way the rest are sorted. */
function compareBy(column) {
  return (one, other) => {
    const [a, b] = [column.value(one), column.value(other)];
    if (a == null || b == null) return (a == null) - (b == null) || one.rank - other.rank;
    const order = compareValues(a, b);
    return (ranking.descending ? -order : order) || one.rank - other.rank;
  };
}

function setTicks(ids, isTicked) {
  for (const id of ids) {
    if (isTicked) ranking.unticked.delete(id);
    else ranking.unticked.add(id);
  }
  refresh();
}

function headerCell(column) {
  const name = nameOf(column);
  const isSorted = name === ranking.sortedBy;
  const sort = () => {
    Object.assign(ranking, { sortedBy: name, descending: name === ranking.sortedBy && !ranking.descending });
    refresh();
  };
  const attributes = {
    class: column.numeric && "number",
    "aria-sort": isSorted && (ranking.descending ? "descending" : "ascending"),
  };
  return element("th", attributes, element("button", { onclick: sort, title: name, "data-key": name }, column.title));
}

function updateHeader(sweep, columns, runs) {
  const ids = runs.map((run) => run.id).sort();
  const checked = ids.some((id) => !ranking.unticked.has(id));
  const data = [sweep.id, columns.map(nameOf), ranking.sortedBy, ranking.descending, ids, checked];
  fill($("ranking").tHead, data, () => {
    const onchange = (event) => setTicks(ids, event.target.checked);
    const tick = element("input", {
      type: "checkbox",
      checked,
      onchange,
      "aria-label": "Draw all the curves",
      "data-key": "all",
    });
    return element("tr", {}, element("th", {}, tick), columns.map(headerCell), element("th"));
  });
}

function pickOut(id) {
  for (const plot of [timeline, ...charts.map((chart) => chart.plot), ...scatters.values()]) plot.focus(id);
}

/** A row with its first and last cell, which stay for as long as it does, so that they keep the keyboard's focus. */
function newRow(id) {
  const onclick = (event) => {
    const isSelecting = !getSelection().isCollapsed && row.contains(getSelection().anchorNode);
    if (!isSelecting && !event.target.closest("td:first-child, .actions")) openRun(id);
  };
  const onkeydown = (event) => {
    const neighbours = { ArrowUp: row.previousSibling, ArrowDown: row.nextSibling };
    if (event.key === "Enter" && event.target === row) openRun(id);
    if (!neighbours[event.key]) return;
    event.preventDefault();
    neighbours[event.key].focus();
  };
  const tick = element("input", {
    type: "checkbox",
    style: `accent-color: ${colour(id)}`,
    "aria-label": `Draw the curves of run ${id}`,
    onchange: () => setTicks([id], tick.checked),
  });
  const cells = [element("td", {}, tick), element("td", {}, element("div", { class: "actions" }))];
  const row = element("tr", { "data-run": id, tabindex: 0, onclick, onkeydown }, cells);
  for (const kind of ["pointerenter", "focusin"]) row.addEventListener(kind, () => pickOut(id));
  for (const kind of ["pointerleave", "focusout"]) row.addEventListener(kind, () => pickOut(null));
  return row;
}

function updateRow(row, sweep, run, columns) {
  row.classList.toggle("best", run.id === sweep.best);
  row.classList.toggle("open", String(run.id) === place.get("run"));
  row.title = run.error ?? run.reason ?? "";
  if (changed(row, columns.map(nameOf))) {
    while (row.cells.length > 2) row.cells[1].remove();
    row.lastChild.before(...columns.map((column) => element("td", { class: column.numeric && "number" })));
  }
  row.querySelector("input").checked = !ranking.unticked.has(run.id);
  columns.forEach((column, index) => {
    const shown = [column.value(run), column.alsoShows?.(run), run.total_steps, standingOf(sweep, run), run.tied];
    fill(row.cells[index + 1], shown, () => column.cell(run));
  });
  showActions(row.querySelector(".actions"), runActions(sweep, run));
}

/** Whether the user may be about to act on a row. No row moves then, or Stop could hit another run. */
const isAiming = () => $("ranking").matches(":hover, :has(tbody :focus-visible)");

/** Lists the runs with these ids, and returns whether they stand in that order. */
function updateRows(sweep, columns, wanted) {
  const body = $("ranking").tBodies[0];
  const view = JSON.stringify([$("filter").value, ranking.sortedBy, ranking.descending]);
  const held = isAiming() && view === ranking.view ? [...body.rows].map((row) => Number(row.dataset.run)) : [];
  const ids = [...new Set([...held, ...wanted])].slice(0, MOST_ROWS);
  const runs = new Map(sweep.runs.map((run) => [run.id, run]));
  ranking.view = view;
  keepingFocus(body, () => {
    ids.forEach((id, index) => {
      if (!ranking.rows.has(id)) ranking.rows.set(id, newRow(id));
      const row = ranking.rows.get(id);
      row.inert = !runs.has(id); // It has been deleted, and only keeps its place.
      if (runs.has(id)) updateRow(row, sweep, runs.get(id), columns);
      if (body.rows[index] !== row) body.insertBefore(row, body.rows[index] ?? null);
    });
    while (body.rows.length > ids.length) body.lastChild.remove();
  });
  return ids.join() === wanted.join();
}

/** Returns the runs whose curves are to be drawn. */
function updateRanking(sweep) {
  const columns = columnsOf(sweep);
  const sorting = columns.find((column) => nameOf(column) === ranking.sortedBy) ?? columns[0];
  const runs = filtered(sweep.runs, $("filter").value).sort(compareBy(sorting));
  const listed = runs.slice(0, MOST_ROWS).map((run) => run.id);
  const drawn = runs.filter((run) => !ranking.unticked.has(run.id));
  updateHeader(sweep, columns, runs);
  const isInOrder = updateRows(sweep, columns, listed);
  const keys = ["run", "state", ...columns.filter((column) => column.key).map((column) => column.title)];
  if (sweep.runs.some((run) => run.is_baseline)) keys.push("baseline");
  $("shown").textContent = [
    !isInOrder && "The rows keep their places until you leave the table.",
    listed.length < sweep.runs.length && `${listed.length} of ${number(sweep.runs.length)} runs are listed.`,
    !runs.length && sweep.runs.length && `The filter's keys are: ${keys.join(", ")}.`,
    drawn.length > MOST_CURVES && `The first ${MOST_CURVES} are drawn.`,
  ]
    .filter(Boolean)
    .join(" ");
  return drawn.slice(0, MOST_CURVES).sort((one, other) => one.id - other.id);
}

// A notice that came or went above the table would move all its rows under the pointer.
$("ranking").addEventListener("pointerenter", () => {
  $("overview").style.height = `${$("overview").getBoundingClientRect().height}px`;
});
$("ranking").addEventListener("pointerleave", () => {
  $("overview").style.height = "";
  refresh();
});
