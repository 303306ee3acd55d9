// The open sweep: its heading and figures, and the parts below them.

function figuresOf(sweep) {
  const best = sweep.runs.find((run) => run.id === sweep.best);
  const sum = (value) => sweep.runs.reduce((total, run) => total + value(run), 0);
  const [done, total] = [sum((run) => run.step), sum((run) => run.total_steps ?? run.step)];
  const counts = Object.entries(Object.groupBy(sweep.runs, (run) => run.state)).map(([state, runs]) => `${runs.length} ${state}`);
  const from = best?.baseline == null ? "" : `, from ${number(best.baseline)} at step 0`;
  return [
    [`Best ${objectiveOf(sweep)}`, number(best?.score), best ? `run ${best.id}${from}` : "no run has one yet"],
    ["Runs", number(sweep.runs.length), [...counts, ...(sweep.trials_left ? [`${sweep.trials_left} to be drawn`] : [])].join(", ")],
    ["Steps", number(done), `of ${number(total)}${sweep.steps_saved ? `, ${number(sweep.steps_saved)} saved by ending runs early` : ""}`],
    ...(isActive(sweep) ? [["Time left", duration(sweep.seconds_left) || "–", "if no run ends early"]] : []),
  ];
}

async function updateSweep(sweep) {
  $("sweep").hidden = !sweep;
  document.title = sweep ? `${sweep.name} · tunefleet` : "tunefleet";
  if (!sweep) return updateDetails(null);
  $("sweep").dataset.name = sweep.name;
  const state = sweep.paused ? "paused" : sweep.state;
  const aims = Object.entries(sweep.objective).map(([metric, way]) => `${way === "min" ? "lowest" : "highest"} ${metric}`);
  const asOf = source.live ? "" : `, as of ${new Date(source.data.written_at).toLocaleString()}`;
  fill($("title"), [sweep.id, sweep.name, state], () => [
    element("h1", {}, sweep.name, stateMark(state)),
    element("div", { class: "muted" }, `Submitted by ${sweep.owner}, and ranked by the ${aims.join(" and the ")}${asOf}`),
  ]);
  fill($("sweep-actions"), [sweep.name, isActive(sweep), canResume(sweep)], () => sweepActions(sweep));
  const notices = [sweep.paused, ...sweep.waits_for.map((name) => `It waits for ${name} to end.`), ...sweep.warnings].filter(Boolean), figures = figuresOf(sweep);
  fill($("notices"), notices, () => notices.map((text) => notice(text)));
  fill($("figures"), figures, () =>
    figures.map(([title, value, note]) =>
      element("div", { class: "card" }, element("span", { class: "muted" }, title), element("b", {}, value), element("small", { class: "muted" }, note))));
  const drawn = updateRanking(sweep);
  await Promise.all([updateDetails(sweep), ...charts.map((chart) => chart.update(sweep, drawn))]);
  await updateTimeline(sweep);
}
