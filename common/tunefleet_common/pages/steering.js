// Stopping, resuming, deleting and cloning. A report has none of these.

const STARTS = {
  fresh: "from the base model",
  weights: "from this run's weights, with a new optimizer and schedule",
  state: "from this run's step, as if it went on",
};

/** Shows a form until it is cancelled, or `confirm` succeeds. What the controller refuses is shown in it. */
function ask(title, content, verb, confirm) {
  const problem = element("p", { class: "problem", role: "alert" }), dialog = $("dialog");
  const button = verb && element("button", { class: "primary" }, verb);
  const submit = async (event) => {
    event.preventDefault();
    [button.disabled, problem.textContent] = [true, ""];
    await confirm(new FormData(event.target)).then(() => dialog.close(), (error) => (problem.textContent = error.message));
    button.disabled = false;
    refresh();
  };
  const cancel = element("button", { type: "button", onclick: () => dialog.close() }, verb ? "Cancel" : "Close");
  const actions = element("div", { class: "actions" }, cancel, button);
  dialog.replaceChildren(element("form", { onsubmit: submit }, element("h1", {}, title), content, problem, actions));
  dialog.showModal();
}

function action(verb, act, kind) {
  const click = async ({ target }) => {
    target.disabled = true;
    await Promise.resolve(act()).catch((error) => ask(`Cannot ${verb.toLowerCase()}`, notice(error.message, "error")));
    target.disabled = false;
    refresh();
  };
  return source.live && element("button", { onclick: click, class: kind }, verb);
}

const steerable = (run) => [run.id, isActive(run), ["stopped", "pruned", "failed"].includes(run.state)];

function deletion(sweep, runs) {
  const what = runs ? `run ${runs[0]}` : sweep.name;
  const warning = () => element("p", {}, "Its models, checkpoints and logs are removed for good.");
  const remove = async () => {
    await source.order(sweep.name, "delete", runs);
    location.hash = runs ? place.link(sweep.name) : "";
  };
  return action("Delete", () => ask(`Delete ${what}?`, warning(), "Delete", remove), "danger");
}

function runActions(sweep, run) {
  const [id, canStop, canResume] = steerable(run);
  return [
    (canStop && action("Stop", () => source.order(sweep.name, "stop", [id]))) ||
      (canResume && action("Resume", () => source.order(sweep.name, "resume", [id]))),
    action("Clone", () => askForClone(sweep, run)),
    deletion(sweep, [id]),
  ];
}

const canResume = (sweep) => sweep.state === "stopped" || sweep.runs.some((run) => ["stopped", "failed"].includes(run.state));

const sweepActions = (sweep) => [
  isActive(sweep) && action("Stop all", () => source.order(sweep.name, "stop", null)),
  canResume(sweep) && action("Resume all", () => source.order(sweep.name, "resume", null)),
  deletion(sweep, null),
];

const written = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** As in a spec: a number, true, false, null, a list in brackets or a JSON mapping, and otherwise text. */
function parsed(text) {
  text = text.trim();
  if (/^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(text)) return Number(text);
  try {
    return JSON.parse(text);
  } catch {
    return /^\[.*\]$/.test(text) ? text.slice(1, -1).split(",").map(parsed) : text || null;
  }
}

async function askForClone(sweep, run) {
  const config = flatten(await source.config(sweep.name, run.id)).filter(([key]) => /^(args|lora)\./.test(key));
  const before = new Map(config.sort(([a], [b]) => (b in run.params) - (a in run.params)).map(([key, value]) => [key, written(value)]));
  const field = ([key, value]) =>
    element("label", { class: key in run.params && "differs" }, key, element("input", { type: "hidden", name: "key", value: key }), element("input", { name: "value", value, "aria-label": key }));
  const fields = element("div", { class: "fields" }, [...before].map(field));
  const add = () => {
    const key = element("input", { name: "key", placeholder: "args.weight_decay", "aria-label": "Key" });
    fields.append(element("div", {}, key, element("input", { name: "value", placeholder: "0.1", "aria-label": "Value" })));
    key.focus();
  };
  const starts = Object.entries(STARTS).map(([value, text]) =>
    element("label", {}, element("input", { type: "radio", name: "start", value, checked: value === "fresh" }), ` ${value}: `, element("span", { class: "muted" }, text)));
  const content = [fields, element("button", { type: "button", onclick: add }, "Set another key"), element("fieldset", {}, starts)];
  ask(`Clone run ${run.id}`, content, "Clone", async (form) => {
    const values = form.getAll("value"), pairs = form.getAll("key").map((key, index) => [key.trim(), values[index]]);
    const changes = pairs.filter(([key, text]) => (key || text) && before.get(key) !== text).map(([key, text]) => [key, parsed(text)]);
    await source.clone(sweep.name, run.id, Object.fromEntries(changes), form.get("start"));
  });
}
