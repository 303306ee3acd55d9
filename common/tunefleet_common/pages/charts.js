// One metric's curves, for all the runs that are shown.

const MOST_CURVES = 200;
const POINTS_PER_CHART = 24000;

const plotly = new Promise((resolve) => (window.Plotly ? resolve() : $("plotly").addEventListener("load", resolve)));

/** Plotly reads some tags in its labels. */
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

const PLOT_OPTIONS = { displayModeBar: false, showTips: false };

function plotLayout(xaxis, yaxis) {
  const style = getComputedStyle(document.documentElement);
  const [line, muted, card, text] = ["line", "muted", "card", "text"].map((name) => style.getPropertyValue(`--${name}`));
  const axis = { gridcolor: line, linecolor: line, zeroline: false };
  return {
    margin: { l: 56, r: 10, t: 8, b: 36 },
    paper_bgcolor: card,
    plot_bgcolor: card,
    font: { color: muted, family: "system-ui, sans-serif", size: 11 },
    hoverlabel: { bgcolor: card, font: { color: text }, align: "left" },
    hovermode: "closest",
    showlegend: false,
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
  };
}

/** Draws into `node`, which from then on follows its own width, and opens the run whose mark is clicked. */
async function plot(node, traces, layout, runOf) {
  const isNew = !node.layout;
  await plotly;
  await Plotly.react(node, traces, layout, PLOT_OPTIONS);
  if (!isNew) return;
  node.on("plotly_click", ({ points }) => openRun(runOf(points[0])));
  let width = node.clientWidth;
  new ResizeObserver(() => {
    if (node.clientWidth && width !== (width = node.clientWidth)) Plotly.Plots.resize(node);
  }).observe(node);
}

/** An exponential moving average that does not lean towards its start. */
function smoothed(values, weight) {
  let sum = 0, count = 0;
  return values.map((value) => (value == null ? null : (sum = sum * weight + value) / (count = count * weight + 1)));
}

class Chart {
  curves = new Map();
  /** The steps that are zoomed in on, which the controller can give in more detail. */
  zoom = {};

  constructor(preferred) {
    this.preferred = preferred;
    this.select = element("select", { "aria-label": "Metric", onchange: () => this.choose() });
    this.node = element("div", { class: "plot" });
    $("charts").append(element("div", {}, this.select, this.node));
  }

  choose() {
    this.chosen = this.select.value;
    refresh();
  }

  async update(sweep, runs) {
    const metrics = [...new Set(sweep.runs.flatMap((run) => Object.keys(run.metrics)))].sort();
    const metric = [this.chosen, ...this.preferred(sweep), ...metrics].find((name) => metrics.includes(name));
    fill(this.select, metrics, () => metrics.map((name) => element("option", { value: name }, name)));
    if (this.select.value !== metric) this.select.value = metric;
    const axis = $("axis").value, view = JSON.stringify([sweep.id, metric, axis]);
    if (this.view !== view) [this.view, this.zoom] = [view, {}];
    const points = Math.min(2000, Math.floor(POINTS_PER_CHART / Math.max(1, runs.length)));
    if (metric) await this.load(sweep, runs, { metric, points, ...this.zoom });
    const settings = [view, $("smoothing").value, $("logarithmic").checked, document.documentElement.className];
    const drawn = runs.filter((run) => metric && this.curves.has(run.id));
    if (changed(this.node, [settings, sweep.best, drawn.map((run) => [run.params, this.curves.get(run.id).stamp])])) {
      await this.draw(sweep, drawn, axis);
    }
  }

  /** Asks only for the runs that have logged something since. */
  async load(sweep, runs, options) {
    const stamp = (run) => JSON.stringify([sweep.id, run.id, options, run.metrics[options.metric], run.step]);
    const stale = runs.filter((run) => this.curves.get(run.id)?.stamp !== stamp(run));
    if (!stale.length) return;
    const loaded = await source.curves(sweep.name, stale.map((run) => run.id), options);
    for (const run of stale) {
      const curve = loaded.find((each) => each.run === run.id) ?? { steps: [], times: [], values: [] };
      this.curves.set(run.id, { ...curve, stamp: stamp(run) });
    }
  }

  async draw(sweep, runs, axis) {
    const start = Math.min(...runs.map((run) => this.curves.get(run.id).times[0] ?? Infinity));
    const traces = runs.map((run) => {
      const { steps, times, values } = this.curves.get(run.id);
      return {
        uid: `run${run.id}`,
        meta: [run.id, asText(label(run).slice(0, 120))],
        x: axis === "steps" ? steps : times.map((time) => (time - start) / 60),
        y: smoothed(values, Number($("smoothing").value)),
        mode: values.length * runs.length <= 400 && values.length <= 12 || values.length === 1 ? "lines+markers" : "lines",
        line: { color: colour(run.id), width: run.id === sweep.best ? 2.8 : runs.length > 30 ? 1 : 1.6 },
        marker: { size: 5 },
        hovertemplate: "<b>Run %{meta[0]}</b> %{meta[1]}<br>%{y:.5~g} at %{x:.6~r}<extra></extra>",
      };
    });
    const xaxis = { title: { text: axis === "steps" ? "step" : "minutes", standoff: 4 } };
    const layout = plotLayout(xaxis, { type: $("logarithmic").checked ? "log" : "linear", exponentformat: "e" });
    const isNew = !this.node.layout;
    await plot(this.node, traces, { ...layout, uirevision: this.view + layout.yaxis.type }, (point) => point.data.meta[0]);
    if (isNew) this.node.on("plotly_relayout", () => this.onZoom());
  }

  onZoom() {
    const { autorange, range } = this.node.layout.xaxis;
    const [first, last] = range.map((step) => Math.max(0, Math.round(step)));
    this.zoom = autorange || $("axis").value !== "steps" ? {} : { first, last };
    refresh();
  }

  /** Dims the other runs. This goes by style, since drawing hundreds of curves again would lag behind the pointer. */
  focus(id) {
    this.node.querySelector(".focus")?.classList.remove("focus");
    const curve = this.node.querySelector(`.scatterlayer .tracerun${id}`);
    curve?.classList.add("focus");
    this.node.classList.toggle("focused", Boolean(curve));
  }
}

const objectiveOf = (sweep) => Object.keys(sweep.objective)[0];
const charts = [
  new Chart((sweep) => [objectiveOf(sweep)]),
  new Chart((sweep) => [objectiveOf(sweep).replace(/^eval_/, ""), "loss", "grad_norm"].filter((name) => name !== objectiveOf(sweep))),
];
