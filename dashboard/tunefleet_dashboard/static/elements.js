"use strict";
// Elements and formats. Users' text only ever becomes a text node or an attribute's value.

const $ = (id) => document.getElementById(id);

function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false && child !== ""));
  return node;
}

const drawnFrom = new WeakMap();

/** Whether `data` differs from what `node` was last drawn from. Drawing it again would lose a click or a selection. */
function changed(node, data) {
  const text = JSON.stringify(data);
  if (drawnFrom.get(node) === text) return false;
  drawnFrom.set(node, text);
  return true;
}

/** After `change`, the keyboard's focus is on the element within `node` that had it, or on one with its `data-key`. */
function keepingFocus(node, change) {
  const focused = document.activeElement;
  const isWithin = node.contains(focused);
  change();
  if (!isWithin || document.activeElement === focused) return;
  const successor = [...node.querySelectorAll("[data-key]")].find((each) => each.dataset.key === focused.dataset.key);
  (successor ?? focused).focus({ preventScroll: true });
}

function fill(node, data, children) {
  if (changed(node, data)) keepingFocus(node, () => node.replaceChildren(...[children()].flat().filter(Boolean)));
}

const stateMark = (state, text = state) => element("span", { class: `state ${state}` }, text);
const notice = (text, kind = "") => element("div", { class: `notice ${kind}` }, text);
const isActive = (each) => each.state === "waiting" || each.state === "running";
const priorityTag = (sweep) =>
  isActive(sweep) && sweep.priority !== "normal" && element("span", { class: "tag" }, `${sweep.priority} priority`);

function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1e12) return value.toExponential(2);
  if (Number.isInteger(value) || size >= 1e4) return Math.round(value).toLocaleString("en");
  return size < 1e-3 ? value.toExponential(2) : value.toFixed(4);
}

function duration(seconds) {
  if (seconds == null) return "";
  const minutes = Math.floor(Math.round(seconds) / 60);
  if (minutes >= 60) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return `${minutes ? `${minutes} min ` : ""}${Math.round(seconds) % 60} s`;
}

function bytes(size) {
  if (size == null) return "–";
  if (size >= 2 ** 30) return `${(size / 2 ** 30).toFixed(1)} GiB`;
  return size >= 2 ** 20 ? `${Math.round(size / 2 ** 20)} MiB` : `${Math.round(size / 2 ** 10)} KiB`;
}

/** A value of a spec, as short as it can be read. */
function plain(value) {
  if (value === undefined) return "";
  if (Array.isArray(value)) return value.map(plain).join(", ");
  if (typeof value === "string") return value;
  if (typeof value !== "number" || Number.isSafeInteger(value)) return JSON.stringify(value);
  const rounded = Number(value.toPrecision(4));
  return Math.abs(rounded) < 0.01 || Math.abs(rounded) > 1e9 ? rounded.toExponential() : String(rounded);
}

const compareValues = (a, b) =>
  typeof a === "number" && typeof b === "number" ? a - b : plain(a).localeCompare(plain(b), "en", { numeric: true });

const shortKey = (key, keys) => {
  const last = (each) => each.split(".").pop();
  return keys.filter((other) => last(other) === last(key)).length > 1 ? key : last(key);
};

const label = (run) =>
  Object.entries(run.params)
    .map(([key, value]) => `${shortKey(key, Object.keys(run.params))}=${plain(value)}`)
    .join(" ");

const cloneOf = (run) => `${run.start === "fresh" ? "" : `${run.start} `}clone of ${run.parent}`;

/** With `trainer: none`, a step is an answered prompt. */
const atStep = (sweep, step) => (sweep.trains ? `at step ${step}` : `after ${number(step)} prompts`);

/** Such a run has one score and no steps. With `trainer: none`, a baseline counts its prompts as any run does. */
const isScoredAtOnce = (sweep, run) => run.is_baseline && sweep.trains;

const hasOnlyPartialScore = (run) => run.partial_rows != null && run.score == null;
const stateOf = (run) => (run.is_set_aside ? "set aside" : run.state);

const isEvaluated = (metric) => metric.startsWith("eval_");

/** The step at which the run's `eval_` values were measured, or null if they are those of the step that it is at. */
const earlierEvaluation = (run) => {
  const step = run.selected_step ?? (hasOnlyPartialScore(run) ? run.partial_step : run.evaluated_step);
  return step === run.step ? null : step;
};

/** Transformers logs a loss that is not finite as 0, which would make a diverged run look the best of all. */
const hidesDivergence = (run, metric) => run.state === "diverged" && metric === "loss";
const trusted = (run, metric, value) => (hidesDivergence(run, metric) ? null : value);

/** The latest of all that has a curve. */
const valuesOf = (run) => ({
  ...Object.fromEntries(Object.entries(run.metrics).map(([name, value]) => [name, trusted(run, name, value)])),
  ...Object.fromEntries(Object.entries(run.throughput).map(([name, value]) => [`throughput/${name}`, value])),
});

const PALETTE = [
  "#3b76f0",
  "#f0883b",
  "#22a565",
  "#e0488f",
  "#8f5fe8",
  "#14a8c2",
  "#c9a400",
  "#e04848",
  "#7b8aa6",
  "#7cb518",
  "#a9683a",
  "#d98ce8",
  "#5a4fd0",
  "#0f8577",
  "#f49a9a",
  "#7db8f5",
];
const colour = (id) => PALETTE[(id - 1) % PALETTE.length];
