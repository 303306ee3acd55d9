// Which run had which worker, and when.

let timelineStamp, timelineChunks = [];

async function updateTimeline(sweep) {
  const stamp = JSON.stringify([sweep.id, sweep.runs.map((run) => [run.step, run.worker])]);
  if (stamp !== timelineStamp) [timelineChunks, timelineStamp] = [await source.chunks(sweep.name), stamp];
  const chunks = timelineChunks, node = $("timeline");
  if (!changed(node, [sweep.id, chunks.length, chunks.at(-1), document.documentElement.className])) return;
  const start = chunks.reduce((earliest, chunk) => Math.min(earliest, chunk.first_step_at), Infinity);
  const workers = [...new Set(chunks.map((chunk) => asText(chunk.worker)))].sort().reverse();
  const bars = {
    type: "bar",
    orientation: "h",
    y: chunks.map((chunk) => asText(chunk.worker)),
    base: chunks.map((chunk) => (chunk.first_step_at - start) / 60),
    x: chunks.map((chunk) => (chunk.last_step_at - chunk.first_step_at) / 60),
    marker: { color: chunks.map((chunk) => colour(chunk.run)) },
    customdata: chunks.map((each) => [each.run, each.from_step, each.to_step, duration(each.last_step_at - each.first_step_at)]),
    hovertemplate: "<b>Run %{customdata[0]}</b><br>steps %{customdata[1]} to %{customdata[2]}, in %{customdata[3]}<extra></extra>",
  };
  const yaxis = { type: "category", categoryarray: workers, automargin: true, showgrid: false, fixedrange: true, ticksuffix: "  " };
  const layout = plotLayout({ title: { text: "minutes", standoff: 4 }, rangemode: "tozero" }, yaxis);
  const height = 50 + 28 * Math.max(1, workers.length);
  node.style.height = `${height}px`;
  await plot(node, [bars], { ...layout, barmode: "overlay", uirevision: sweep.id }, (point) => point.customdata[0]);
  if (node._fullLayout.height !== height) Plotly.Plots.resize(node);
}
