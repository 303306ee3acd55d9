// The buttons that stop, resume, clone and delete. A report has none of them.
// An action is {verb, act(requestKey)}, and perhaps an `isPossible`, an `isHidden`, a `hint` and a `kind` of button.

const actionOf = new WeakMap();

/** Names one request. The controller carries out a request once, however often it is sent with this key. */
const newRequestKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

async function perform({ verb, act, isPossible = true }) {
  if (!isPossible) return;
  const requestKey = newRequestKey();
  try {
    await act(requestKey);
  } catch (error) {
    ask(`Cannot ${verb.toLowerCase()}`, notice(error.message, "error"), "Try again", () => act(requestKey));
  }
  refresh();
}

/** A button stays in its place while its action is not possible, so a click on Stop can never land on Resume. */
function showActions(node, actions) {
  if (!source.live) return;
  const onclick = (event) => perform(actionOf.get(event.target));
  if (!node.firstChild)
    node.append(
      ...actions.map(({ verb, kind, hint }) => element("button", { onclick, class: kind, title: hint }, verb)),
    );
  actions.forEach((action, index) => {
    const button = node.children[index];
    const isPossible = action.isPossible ?? true;
    actionOf.set(button, action);
    button.ariaDisabled = String(!isPossible);
    button.hidden = action.isHidden ?? false;
    button.tabIndex = isPossible ? 0 : -1;
  });
}

/** Of the run, or without one of the whole sweep. */
function deletion(sweep, run) {
  const warning = `The sweep belongs to ${sweep.owner}. ${run ? "This run's" : "Its"} models, checkpoints and logs are removed for good.`;
  const what = run ? `run ${run.id} of ${sweep.name}` : sweep.name;
  const remove = async (requestKey) => {
    await source.change(sweep, "delete", { runs: run ? [run.id] : null }, requestKey);
    location.hash = run ? place.link(sweep) : "";
  };
  const act = (requestKey) => ask(`Delete ${what}?`, element("p", {}, warning), "Delete", () => remove(requestKey));
  return { verb: "Delete", kind: "danger", act };
}

const order = (sweep, route, body) => (requestKey) => source.change(sweep, route, body, requestKey);

const runActions = (sweep, run) => [
  { verb: "Stop", isPossible: isActive(run), act: order(sweep, "stop", { runs: [run.id] }) },
  {
    verb: "Resume",
    isPossible: ["stopped", "pruned", "failed"].includes(run.state) && !run.is_freed,
    act: order(sweep, "resume", { runs: [run.id] }),
  },
  { verb: "Clone", act: (requestKey) => askForClone(sweep, run, requestKey) },
];

const scoring = (sweep, run) => ({
  verb: "Score",
  hint: "Writes the model of a run that was set aside, and evaluates it on all rows.",
  isHidden: !sweep.has_rounds,
  isPossible:
    run.is_set_aside && run.step > 0 && !(run.saving || run.is_freed) && (!run.model || hasOnlyPartialScore(run)),
  act: order(sweep, "score", { runs: [run.id] }),
});

function canResumeAll(sweep) {
  const wouldGoOn = (run) => ["stopped", "failed"].includes(run.state) && !["user", "spec"].includes(run.stopped_by);
  return sweep.runs.some(wouldGoOn) || (sweep.state === "stopped" && sweep.trials_left > 0);
}

const sweepActions = (sweep) => [
  { verb: "Stop all", isPossible: isActive(sweep), act: order(sweep, "stop", {}) },
  {
    verb: "Resume all",
    hint: "Undoes Stop all, and tries failed runs again. Runs that were stopped one by one stay stopped.",
    isPossible: canResumeAll(sweep),
    act: order(sweep, "resume", { undo_stop: true }),
  },
  deletion(sweep),
];

/** Follows the sweep only when that changes, so that an update does not undo a choice that is on its way. */
function showPriority(sweep) {
  if (changed($("priority"), [sweep.id, sweep.priority])) $("priority").value = sweep.priority;
}

$("priority").addEventListener("change", async (event) => {
  await perform({ verb: "Change the priority", act: order(openSweep, "priority", { priority: event.target.value }) });
  drawnFrom.delete($("priority"));
});
