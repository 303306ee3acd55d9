// The sentence that states the sweep's finding, and the command that exports a run.

/** As one word for a POSIX shell. */
const shellQuoted = (word) => (/^[\w.,:+-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function exportCommand(sweep, run) {
  const folder = `${sweep.name}-run-${run.id}`.replace(/[^\p{L}\p{N}._]+/gu, "-").replace(/^[-.]+/, "");
  return ["tunefleet", "export", sweep.name, String(run.id), "--to", folder].map(shellQuoted).join(" ");
}

/** A page that another host serves over plain HTTP has no `navigator.clipboard`. The text stays selected in any case. */
async function copy(node) {
  getSelection().selectAllChildren(node);
  try {
    await navigator.clipboard.writeText(node.textContent);
    return true;
  } catch {
    return document.execCommand("copy");
  }
}

function exportLine(sweep, run) {
  const command = element("code", {}, exportCommand(sweep, run));
  const onclick = async () => {
    button.textContent = (await copy(command)) ? "Copied" : "Press Ctrl+C";
    setTimeout(() => button.replaceChildren("Copy"), 2000);
  };
  const button = element("button", { onclick, "data-key": "copy", title: `Copy the export of run ${run.id}` }, "Copy");
  return element("div", { class: "command" }, element("span", {}, "Export"), command, button);
}

const caveats = (notes) =>
  notes.length > 0 &&
  element(
    "ul",
    { class: "caveats" },
    notes.map((note) => element("li", {}, note)),
  );

/** The notes on the intervals stand under the finding. Until there is a finding, they stand under the ranking. */
function updateFinding(sweep) {
  const best = sweep.runs.find((run) => run.id === sweep.best && run.model);
  $("finding").hidden = !sweep.finding && !best;
  fill($("finding"), [sweep.name, sweep.finding, sweep.interval_notes, best?.id], () => [
    sweep.finding && element("p", {}, sweep.finding),
    sweep.finding && caveats(sweep.interval_notes),
    best && exportLine(sweep, best),
  ]);
  const notes = [...legendOf(sweep), ...(sweep.finding ? [] : sweep.interval_notes)];
  if (sweep.intervals_pending && !sweep.interval_notes.length) notes.push("The intervals are being worked out.");
  const legend = notes.join(" ");
  fill($("legend"), legend, () => legend);
}
