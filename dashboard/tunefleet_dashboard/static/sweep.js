// The open sweep: its heading and figures, and the parts below them.

const PRIORITIES = ["low", "normal", "high"];

let openSweep;

function bestFigure(sweep) {
  const metric = objectiveOf(sweep);
  const [best, leader] = [sweep.best, sweep.leader].map((id) => sweep.runs.find((run) => run.id === id));
  if (!best) return [`Best ${metric}`, "–", sweep.has_rounds ? "no run has one on all rows yet" : "no run has one yet"];
  const step = isEvaluated(metric) ? earlierEvaluation(best) : null;
  const isMean = best.mean != null && best.seeds > 1; // The best seed's own score would flatter its configuration.
  const parts = [
    isMean && `of ${best.seeds} seeds; `,
    `run ${best.id}`,
    isMean && ` has ${number(best.score)}`,
    step != null && ` ${atStep(sweep, step)}`,
    sweep.trains && best.baseline != null && `, from ${number(best.baseline)} at step 0`,
    leader && leader !== best && `; run ${leader.id} leads with ${number(leader.mean ?? leader.score)}`,
  ];
  const note = parts.filter(Boolean).join("");
  return isMean ? [`Best mean ${metric}`, number(best.mean), note] : [`Best ${metric}`, number(best.score), note];
}

function timeFigure(sweep) {
  if (sweep.deadline) {
    const left = Math.max(0, sweep.deadline - Date.now() / 1000);
    return ["Budget left", duration(left), `until ${new Date(sweep.deadline * 1000).toLocaleString()}`];
  }
  const note = sweep.has_rounds ? "depends on which runs go on" : "if no run ends early";
  return ["Time left", duration(sweep.seconds_left) || "–", note];
}

function figuresOf(sweep) {
  const sum = (value) => sweep.runs.reduce((total, run) => total + value(run), 0);
  const [done, total] = [sum((run) => run.step), sum((run) => run.total_steps ?? run.step)];
  const counts = Object.entries(Object.groupBy(sweep.runs, stateOf)).map(([state, runs]) => `${runs.length} ${state}`);
  if (sweep.trials_left) counts.push(`${sweep.trials_left} to be drawn`);
  const saved = sweep.steps_saved ? `, ${number(sweep.steps_saved)} saved by ending runs early` : "";
  return [
    bestFigure(sweep),
    ["Runs", number(sweep.runs.length), counts.join(", ")],
    [sweep.trains ? "Steps" : "Prompts answered", number(done), `of ${number(total)}${saved}`],
    ...(isActive(sweep) ? [timeFigure(sweep)] : []),
  ];
}

function updateOverview(sweep) {
  const state = sweep.paused ? "paused" : sweep.state;
  const aims = Object.entries(sweep.objective).map(
    ([metric, way]) => `${way === "min" ? "lowest" : "highest"} ${metric}`,
  );
  const asOf = source.live ? "" : `, as of ${new Date(source.data.written_at).toLocaleString()}`;
  const tags = sweep.tags.map((tag) => element("span", { class: "tag" }, tag));
  fill($("title"), [sweep.id, sweep.name, state, sweep.tags], () => [
    element("h1", {}, sweep.name, stateMark(state)),
    element(
      "div",
      { class: "muted" },
      `Submitted by ${sweep.owner}, and ranked by the ${aims.join(" and the ")}${asOf}`,
      tags,
    ),
  ]);
  showActions($("sweep-actions"), sweepActions(sweep));
  showPriority(sweep);
  const waits = sweep.waits_for.map((name) => `It waits for ${name} to end.`);
  // Sweeps of one priority take turns all the time, and a notice that came and went would move the page.
  const above = sweep.waits_behind.filter(
    (each) => PRIORITIES.indexOf(each.priority) > PRIORITIES.indexOf(sweep.priority),
  );
  waits.push(...above.map((each) => `It waits behind ${each.name} (${each.owner}, ${each.priority} priority).`));
  const notices = [sweep.paused, ...waits, ...sweep.notices, ...sweep.warnings].filter(Boolean);
  fill($("notices"), notices, () => notices.map((text) => notice(text)));
  const figures = figuresOf(sweep);
  fill($("figures"), figures, () =>
    figures.map(([title, value, note]) =>
      element(
        "div",
        { class: "card" },
        element("span", { class: "muted" }, title),
        element("b", {}, value),
        element("small", { class: "muted" }, note),
      ),
    ),
  );
}

async function updateSweep(sweep) {
  if (sweep?.id !== openSweep?.id) {
    resetRanking();
    resetMattered();
    resetComparison();
    if (openSweep) announce();
  }
  openSweep = sweep;
  $("sweep").hidden = !sweep;
  document.title = sweep ? `${sweep.name} · tunefleet` : "tunefleet";
  if (!sweep) return updateDetails(null);
  $("axis").options[0].text = sweep.trains ? "step" : "prompts";
  updateOverview(sweep);
  updateFinding(sweep);
  updateEvaluations(sweep);
  const drawn = updateRanking(sweep);
  await Promise.all([updateDetails(sweep), ...charts.map((chart) => chart.update(sweep, drawn))]);
  updateMattered(sweep);
  updateComparison(sweep);
  await updateTimeline(sweep);
}

/** What is costly to show waits until it is scrolled to. A report shows all at once, since it may be printed. */
function isNearView(section) {
  const { top, bottom } = section.getBoundingClientRect();
  return !section.hidden && (!source.live || (top < innerHeight && bottom > 0));
}

const onEnteringView = new IntersectionObserver(
  (entries) => entries.some((entry) => entry.isIntersecting) && refresh(),
);
for (const id of source.live ? ["mattered", "answers"] : []) onEnteringView.observe($(id));
