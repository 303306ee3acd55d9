// One metric's curves, for all the runs that are shown.

const MOST_CURVES = 200;
const POINTS_PER_CHART = 24000;

/** A loss or a gradient has blown up when it peaks at this many times the peak of a typical run. */
const BLOW_UP = 10;

/** An exponential moving average that does not lean towards its start. */
function smoothed(values, weight) {
  let sum = 0;
  let count = 0;
  return values.map((value) => {
    if (value == null) return null;
    sum = sum * weight + value;
    count = count * weight + 1;
    return sum / count;
  });
}

function withoutFinalZeros(values) {
  const last = values.findLastIndex(Boolean);
  return values.map((value, index) => (index > last ? null : value));
}

/** The ids of the runs whose curves would flatten the others, if the axis were fitted to them. */
function runaways(runs, metric, curves) {
  const peak = (run) => curves.get(run.id).values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  const peaks = runs
    .filter((run) => run.state !== "diverged")
    .map(peak)
    .filter(Boolean)
    .sort((a, b) => a - b);
  const typical = peaks[Math.floor((peaks.length - 1) / 2)];
  const hasBlownUp = (run) => /(loss|grad_norm)$/.test(metric) && peak(run) > BLOW_UP * typical;
  return new Set(runs.filter((run) => run.state === "diverged" || hasBlownUp(run)).map((run) => run.id));
}

const MOST_LEVELS = 4;

/** A dashed line for each of the best-ranked baselines among `runs` that has a value of the metric. */
function baselineLevels(runs, metric) {
  return runs
    .filter((run) => run.is_baseline && run.metrics[metric] != null)
    .sort((one, other) => one.rank - other.rank)
    .slice(0, MOST_LEVELS)
    .map((run) => ({ run: run.id, y: run.metrics[metric], text: `${run.params.baseline} (run ${run.id})` }));
}

class Chart {
  curves = new Map();
  /** The steps that are zoomed in on, which the controller can give in more detail. */
  zoom = {};

  /** `preferred(sweep, metrics)` lists the metrics to show until the user chooses one. */
  constructor(preferred, isNeeded = () => true) {
    Object.assign(this, { preferred, isNeeded });
    this.select = element("select", { "aria-label": "Metric", onchange: () => this.choose() });
    this.node = element("div", { class: "plot" });
    this.plot = new Plot(this.node, (range) => this.onZoom(range));
    $("charts").append(element("div", {}, this.select, this.node));
  }

  choose() {
    this.chosen = this.select.value;
    refresh();
  }

  async update(sweep, runs) {
    const metrics = [...new Set(sweep.runs.flatMap((run) => Object.keys(valuesOf(run))))].sort();
    this.node.parentNode.hidden = !this.isNeeded(sweep, metrics);
    const metric = [this.chosen, ...this.preferred(sweep, metrics), ...metrics].find((name) => metrics.includes(name));
    fill(this.select, metrics, () => metrics.map((name) => element("option", { value: name }, name)));
    if (this.select.value !== metric) this.select.value = metric;
    const axis = $("axis").value;
    const view = JSON.stringify([sweep.id, metric, axis]);
    if (this.view !== view) {
      this.view = view;
      this.zoom = {};
      this.plot.range = null;
    }
    const points = Math.min(2000, Math.floor(POINTS_PER_CHART / Math.max(1, runs.length)));
    if (metric) await this.load(sweep, runs, { metric, points, ...this.zoom });
    const settings = [view, $("smoothing").value, $("logarithmic").checked, document.documentElement.className];
    const drawn = runs.filter((run) => metric && this.curves.has(run.id));
    if (
      changed(this.node, [
        settings,
        sweep.best,
        sweep.leader,
        drawn.map((run) => [run.params, this.curves.get(run.id).stamp]),
      ])
    ) {
      this.draw(sweep, drawn, metric, axis);
    }
  }

  /** Asks only for the runs that have logged something since. */
  async load(sweep, runs, options) {
    const stamp = (run) =>
      JSON.stringify([sweep.id, run.id, options, valuesOf(run)[options.metric], run.step, run.state === "diverged"]);
    const stale = runs.filter((run) => this.curves.get(run.id)?.stamp !== stamp(run));
    if (!stale.length) return;
    const loaded = await source.curves(
      sweep,
      stale.map((run) => run.id),
      options,
    );
    for (const run of stale) {
      const curve = loaded.find((each) => each.run === run.id) ?? { steps: [], times: [], values: [] };
      const values = hidesDivergence(run, options.metric) ? withoutFinalZeros(curve.values) : curve.values;
      this.curves.set(run.id, { ...curve, values, stamp: stamp(run) });
    }
  }

  draw(sweep, drawn, metric, axis) {
    const runs = drawn.filter((run) => !isScoredAtOnce(sweep, run));
    const start = Math.min(...runs.map((run) => this.curves.get(run.id).times[0] ?? Infinity));
    const unfitted = runaways(runs, metric, this.curves);
    const lines = runs.map((run) => {
      const { steps, times, values } = this.curves.get(run.id);
      return {
        run: run.id,
        x: axis === "steps" ? steps : times.map((time) => (time - start) / 60),
        y: smoothed(values, Number($("smoothing").value)),
        bold: run.id === sweep.best || run.id === sweep.leader,
        mayLeave: unfitted.has(run.id),
        tip: (index) => `${label(run).slice(0, 160)}\n${number(values[index])} ${atStep(sweep, steps[index])}`,
      };
    });
    const wholeSteps = axis === "steps";
    const stepUnit = sweep.trains ? "step" : "prompts answered";
    this.plot.show({
      title: metric,
      unit: wholeSteps ? stepUnit : "minutes",
      lines,
      levels: sweep.trains ? baselineLevels(drawn, metric) : [],
      wholeSteps,
      logarithmic: $("logarithmic").checked,
    });
  }

  onZoom(range) {
    const [first, last] = (range ?? []).map((step) => Math.max(0, Math.round(step)));
    this.zoom = range && $("axis").value === "steps" ? { first, last } : {};
    refresh();
  }
}

const objectiveOf = (sweep) => Object.keys(sweep.objective)[0];
const charts = [
  new Chart((sweep) => [objectiveOf(sweep)]),
  new Chart(
    (sweep, metrics) => {
      const others = sweep.trains ? [objectiveOf(sweep).replace(/^eval_/, ""), "loss", "grad_norm"] : metrics;
      return others.filter((name) => name !== objectiveOf(sweep));
    },
    (sweep, metrics) => sweep.trains || metrics.length > 1,
  ),
];
