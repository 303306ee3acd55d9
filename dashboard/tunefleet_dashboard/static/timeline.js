// Which run had which worker, and when.

const timeline = new Plot($("timeline"));
let timelineStamp;

async function updateTimeline(sweep) {
  const stamp = JSON.stringify([
    sweep.id,
    sweep.runs.map((run) => [run.step, run.worker]),
    document.documentElement.className,
  ]);
  if (stamp === timelineStamp) return;
  const chunks = await source.chunks(sweep);
  const start = chunks.reduce((earliest, chunk) => Math.min(earliest, chunk.first_step_at), Infinity);
  const lanes = [...new Set(chunks.map((chunk) => chunk.worker))].sort();
  const bars = chunks.map((chunk) => ({
    run: chunk.run,
    lane: lanes.indexOf(chunk.worker),
    from: (chunk.first_step_at - start) / 60,
    to: (chunk.last_step_at - start) / 60,
    until: ((chunk.ended_at ?? chunk.last_step_at) - start) / 60,
    tip: () =>
      `on ${chunk.worker}\nsteps ${chunk.from_step} to ${chunk.to_step}, in ${duration(chunk.last_step_at - chunk.first_step_at)}` +
      (chunk.eval_seconds ? `, and ${duration(chunk.eval_seconds)} of evaluation` : ""),
  }));
  if (changed(timeline.node, sweep.id)) timeline.range = null;
  timeline.node.style.height = `${MARGIN.top + MARGIN.bottom + 28 * Math.max(1, lanes.length)}px`;
  timeline.show({ title: "Chunks on the workers", unit: "minutes", bars, lanes: lanes.length ? lanes : [""] });
  timelineStamp = stamp;
}
