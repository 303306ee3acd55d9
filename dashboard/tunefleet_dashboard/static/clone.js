// The form that clones a run, and how it reads what is typed into it.

const STARTS = {
  fresh: "from the base model",
  weights: "from this run's weights, with a new optimizer and schedule",
  state: "from this run's step, as if it went on",
};
const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
const NAMES = /^[\w.\s,'"-]+$/;
/** A function's parameter. A model's own `kwargs` are for loading it. */
const PARAMETER = /^(rewards\.\d+|trainer_kwargs|\w+_class|.*\.(format|function|factory))\.kwargs\./;
const REPEAT = /^data\.train\.\d+\.repeat$/;
const GENERATION = /^metrics\.generation\./;
/** What a run that does not train can change its score by, besides its functions' parameters and `GENERATION`. */
const FOR_SCORING = /^(model\.(name|adapter)$|args\.(per_device_eval_batch_size|seed|chat_template_kwargs)$)/;
const CONSTANTS = new Map(
  Object.entries({ true: true, false: false, null: null, None: null, True: true, False: false }),
);

/** No catalog gives a parameter's type, so its value is written as JSON wherever plain text would read as another. */
function writtenParameter(value) {
  const isPlain = typeof value === "string" && value && value === value.trim() && !/[\r\n]/.test(value);
  return isPlain && parsed(value, []) === value ? value : JSON.stringify(value);
}

function written(key, value) {
  if (PARAMETER.test(key) || GENERATION.test(key)) return writtenParameter(value);
  if (typeof value === "string") return value;
  const isNames = Array.isArray(value) && value.length && value.every((item) => /^[\w.]+$/.test(item));
  return isNames ? value.join(", ") : JSON.stringify(value);
}

function parsedItem(text) {
  if (NUMBER.test(text)) return Number(text);
  return CONSTANTS.has(text) ? CONSTANTS.get(text) : text.replace(/^(['"])(.*)\1$/, "$2");
}

const parsedList = (text) =>
  text
    .split(/[\s,]+/)
    .filter(Boolean)
    .map(parsedItem);

/**
 * The value that `text` stands for in a field that takes these `kinds`, which are names of Python types.
 * Where a field takes a list, names are one. PEFT would read even a single name in a string as a pattern.
 */
function parsed(text, kinds) {
  if (CONSTANTS.get(text) === null) return null;
  if (kinds.includes("bool") && CONSTANTS.has(text)) return CONSTANTS.get(text);
  if (kinds.includes("list") && NAMES.test(text) && text !== "all-linear") return parsedList(text);
  if (kinds.length && kinds.every((kind) => kind === "str" || kind === "NoneType"))
    return text.replace(/^(['"])(.*)\1$/, "$2");
  try {
    return JSON.parse(text);
  } catch {
    return /^\[.*\]$/.test(text) ? parsedList(text.slice(1, -1)) : parsedItem(text);
  }
}

/** The values that differ from those `before`, by their keys. `fields` has the fields of `args` and of `lora`. */
function changesIn(form, before, fields) {
  const texts = form.getAll("value");
  const changes = new Map();
  form.getAll("key").forEach((typedKey, index) => {
    const key = typedKey.trim();
    const text = texts[index].trim();
    if (before.get(key) === texts[index] || (!key && !text)) return;
    if (!key) throw new Error(`The value ${text} needs a key, such as args.weight_decay.`);
    const [block, ...path] = key.split(".");
    const kinds = fields[block]?.[path.join(".")]?.kinds ?? [];
    if (!text) {
      const parents = before.has(key) ? ` The parent has ${before.get(key)}.` : "";
      throw new Error(
        `${key} is empty. Give it a value${kinds.includes("NoneType") ? ", or write null" : ""}.${parents}`,
      );
    }
    changes.set(key, parsed(text, kinds));
  });
  return Object.fromEntries(changes);
}

function cloneForm(run, before, trains) {
  const [someKey, someValue] = trains ? ["args.weight_decay", "0.1"] : ["metrics.generation.max_new_tokens", "64"];
  const field = ([key, value]) =>
    element(
      "label",
      { class: key in run.params && "differs" },
      key,
      element("input", { type: "hidden", name: "key", value: key }),
      element("input", { name: "value", value, "aria-label": key }),
    );
  const fields = element("div", { class: "fields" }, [...before].map(field));
  const add = () => {
    const key = element("input", { name: "key", placeholder: someKey, "aria-label": "Key" });
    fields.append(
      element("div", {}, key, element("input", { name: "value", placeholder: someValue, "aria-label": "Value" })),
    );
    key.focus();
  };
  const starts = Object.entries(STARTS).map(([value, text]) =>
    element(
      "label",
      {},
      element("input", { type: "radio", name: "start", value, checked: value === "fresh" }),
      ` ${value}: `,
      element("span", { class: "muted" }, text),
    ),
  );
  return [
    fields,
    element("button", { type: "button", onclick: add }, "Set another key"),
    trains && element("fieldset", { "aria-label": "Start" }, starts),
  ];
}

function announceClone(sweep, clone, changes) {
  const link = element("a", { href: place.link(sweep, clone.id) }, `Run ${clone.id}`);
  announce(link, ` is a ${cloneOf(clone)}, with ${label({ params: changes }) || "the same values"}.`);
}

async function askForClone(sweep, run, requestKey) {
  const [config, catalog] = await Promise.all([source.config(sweep, run.id), source.fields()]);
  const hasGroups = sweep.runs.some((each) => each.devices > 1);
  const trains = sweep.trains && !run.is_baseline;
  const isForTraining = (key) =>
    /^(args|lora)\./.test(key) || REPEAT.test(key) || (hasGroups && key === "devices_per_run");
  const isForScoring = (key) => FOR_SCORING.test(key) || GENERATION.test(key);
  const isOffered = (key) => PARAMETER.test(key) || (trains ? isForTraining(key) : isForScoring(key));
  const values = flatten(config).filter(([key]) => isOffered(key));
  const searchedFirst = values.sort(([a], [b]) => (b in run.params) - (a in run.params));
  const before = new Map(searchedFirst.map(([key, value]) => [key, written(key, value)]));
  ask(`Clone run ${run.id}`, cloneForm(run, before, trains), "Clone", async (form) => {
    const changes = changesIn(form, before, { args: catalog[config.trainer] ?? {}, lora: catalog.lora });
    const clone = await source.change(
      sweep,
      `runs/${run.id}/clone`,
      { set: changes, start: form.get("start") ?? "fresh" },
      requestKey,
    );
    announceClone(sweep, clone, changes);
  });
  $("dialog").querySelector("[name=value]")?.select();
}
