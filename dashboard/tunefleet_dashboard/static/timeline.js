// Which run had which worker, and when. A group's chunk is drawn on the lane of each of its workers.

const timeline = new Plot($("timeline"));
let timelineStamp;

/** The workers' names by rank. */
const workersOf = (chunk) => (chunk.group.length ? chunk.group : [chunk.worker]);

/** A slot's name begins with its device's name, so this order keeps the slots of a device together. */
const compareWorkers = (one, other) => one.localeCompare(other, "en", { numeric: true });

function chunkTip(sweep, chunk, worker) {
  const { group } = chunk;
  const others = group.filter((name) => name !== worker).join(", ");
  const where = group.length ? `${worker} as rank ${group.indexOf(worker)} of ${group.length}, with ${others}` : worker;
  const unit = sweep.trains ? "steps" : "prompts";
  const steps = `${unit} ${chunk.from_step} to ${chunk.to_step}, in ${duration(chunk.last_step_at - chunk.first_step_at)}`;
  const evaluation = chunk.eval_seconds ? `, and ${duration(chunk.eval_seconds)} of evaluation` : "";
  return `on ${where}\n${steps}${evaluation}`;
}

async function updateTimeline(sweep) {
  const stamp = JSON.stringify([
    sweep.id,
    sweep.runs.map((run) => [run.step, run.worker]),
    document.documentElement.className,
  ]);
  if (stamp === timelineStamp) return;
  const chunks = await source.chunks(sweep);
  const start = chunks.reduce((earliest, chunk) => Math.min(earliest, chunk.first_step_at), Infinity);
  const lanes = [...new Set(chunks.flatMap(workersOf))].sort(compareWorkers);
  const bars = chunks.flatMap((chunk) =>
    workersOf(chunk).map((worker) => ({
      run: chunk.run,
      lane: lanes.indexOf(worker),
      from: (chunk.first_step_at - start) / 60,
      to: (chunk.last_step_at - start) / 60,
      until: ((chunk.ended_at ?? chunk.last_step_at) - start) / 60,
      tip: () => chunkTip(sweep, chunk, worker),
    })),
  );
  if (changed(timeline.node, sweep.id)) timeline.range = null;
  timeline.node.style.height = `${MARGIN.top + MARGIN.bottom + 28 * Math.max(1, lanes.length)}px`;
  timeline.show({ title: "Chunks on the workers", unit: "minutes", bars, lanes: lanes.length ? lanes : [""] });
  timelineStamp = stamp;
}
