// The runs' scores against one of the values in which they differ.

/** With more different numbers than this, a value gets an axis of numbers instead of a place for each. */
const MOST_PLACES = 8;

/** A score is drawn at the edge if it is this many times further from the median than the best score is. */
const FAR_OUT = 8;

const median = (sorted) => sorted[Math.floor((sorted.length - 1) / 2)];

function logTicks(low, high) {
  const powers = ticksBetween(Math.floor(low), Math.ceil(high), 5, 1);
  const factors = high - low > 2.5 ? [1] : [1, 3];
  const values = powers.flatMap((power) => factors.map((factor) => factor * 10 ** power));
  return values.map((value) => [Math.log10(value), tickText(value)]);
}

/** It is logarithmic if the values span a factor of ten, and lie more evenly that way. */
function numberAxis(values) {
  const sorted = values.toSorted((a, b) => a - b);
  const [low, high] = [sorted[0], sorted.at(-1)];
  const isLogarithmic = low > 0 && high >= 10 * low && median(sorted) < (Math.sqrt(low * high) + (low + high) / 2) / 2;
  const scaled = isLogarithmic ? Math.log10 : Number;
  const span = extent(sorted.map(scaled), 0.06);
  const least = sorted.every(Number.isInteger) ? 1 : 0;
  return {
    span,
    ticks: isLogarithmic ? logTicks(...span) : ticksBetween(...span, 4, least).map((at) => [at, tickText(at)]),
    positionOf: (value) => (value === undefined ? null : scaled(value)),
    remark: isLogarithmic ? "log scale" : "",
  };
}

/** The runs at one place are spread a little, so that equal scores do not hide each other. */
function placesAxis(values) {
  const distinct = [...new Map(values.map((value) => [JSON.stringify(value), value])).values()];
  const text = (value) => (value === undefined ? "not set" : plain(value));
  distinct.sort((a, b) => (a === undefined) - (b === undefined) || compareValues(a, b));
  const places = new Map(distinct.map((value, index) => [JSON.stringify(value), index]));
  const spread = distinct.length < values.length ? 0.36 : 0;
  return {
    span: [-0.5, distinct.length - 0.5],
    ticks: distinct.map((value, index) => [index, text(value)]),
    positionOf: (value, id) => places.get(JSON.stringify(value)) + spread * (((id * 0.618) % 1) - 0.5),
  };
}

function axisFor(values) {
  const set = values.filter((value) => value !== undefined);
  const isRange = set.every((value) => typeof value === "number") && new Set(set).size > MOST_PLACES;
  return isRange ? numberAxis(set) : placesAxis(values);
}

function kindOfPoint(sweep, run) {
  if (run.state === "diverged") return "diverged";
  if (run.id === sweep.best) return "best";
  if (run.state !== "completed") return "early";
  return run.tied ? "tied" : "completed";
}

/** In the order of drawing, each with its colour's name in the style sheet and its words in the legend. */
const POINT_KINDS = {
  diverged: ["--bad", "✕", "diverged"],
  early: ["--muted", "○", "not at its last step"],
  completed: ["--accent", "●", "completed"],
  tied: ["--good", "●", "tied with the best"],
  best: ["--good", "◉", "best"],
};

function farOutTest(runs, direction) {
  const cost = (run) => (direction === "min" ? run.score : -run.score);
  const costs = runs.filter((run) => run.state !== "diverged").map(cost);
  costs.sort((a, b) => a - b);
  const reach = FAR_OUT * (median(costs) - costs[0]);
  return (run) => costs.length > 4 && reach > 0 && cost(run) > median(costs) + reach;
}

/** The baselines' lines. The axis is not fitted to a line that would leave the points under a quarter of the height. */
function levelsBeside(points, baselines, metric) {
  const scores = points.filter((point) => !point.mayLeave && point.y[0] != null).map((point) => point.y[0]);
  const [low, high] = extent(scores, 3);
  return baselineLevels(baselines, metric).map((level) => ({ ...level, mayLeave: level.y < low || level.y > high }));
}

class Scatter extends Plot {
  showScores(sweep, runs, baselines, key) {
    const metric = objectiveOf(sweep);
    const axis = axisFor(runs.map((run) => run.params[key]));
    const isFarOut = farOutTest(runs, sweep.objective[metric]);
    const outcome = (run) => (run.state === "diverged" ? "" : `, ${metric} ${number(run.score)}`);
    const points = runs.map((run) => ({
      run: run.id,
      kind: kindOfPoint(sweep, run),
      x: [axis.positionOf(run.params[key], run.id)],
      y: [run.state === "diverged" ? null : run.score],
      mayLeave: isFarOut(run),
      tip: () => `${label(run).slice(0, 160)}\n${run.state} ${atStep(sweep, run.step)}${outcome(run)}`,
    }));
    const lines = points.filter((point) => point.x[0] != null);
    const unset = points.length - lines.length;
    const remarks = [axis.remark, unset && `not set in ${unset}`].filter(Boolean).join(", ");
    const unit = `${shortKey(key, paramKeys(sweep.runs))}${remarks && ` (${remarks})`}`;
    const worstEdge = sweep.objective[metric] === "min" ? "top" : "bottom";
    const levels = levelsBeside(lines, baselines, metric);
    this.show({
      title: `${metric} against ${key}`,
      unit,
      lines,
      levels,
      span: axis.span,
      ticks: axis.ticks,
      worstEdge,
    });
  }

  /** A point that is off the chart is drawn at its edge, so it needs no note. */
  noteOffChart() {}

  isOffChart(point) {
    const y = this.toY(point.y[0]);
    return !(y >= this.box.top && y <= this.box.bottom);
  }

  pixelOf(point) {
    const edge = this.content.worstEdge === "top" ? this.box.top - 2 : this.box.bottom - 5;
    return [this.toX(point.x[0]), this.isOffChart(point) ? edge : this.toY(point.y[0])];
  }

  drawMarks(pen) {
    const { lines } = this.content;
    const style = getComputedStyle(this.node);
    const dims = lines.some((point) => point.run === this.focused);
    pen.lineWidth = 1.4;
    for (const [kind, [colourName]] of Object.entries(POINT_KINDS)) {
      pen.strokeStyle = pen.fillStyle = style.getPropertyValue(colourName);
      for (const point of lines.filter((each) => each.kind === kind)) {
        pen.globalAlpha = dims && point.run !== this.focused ? 0.15 : 0.85;
        this.drawPoint(pen, point, lines.length > 60 ? 2.8 : 3.8);
      }
    }
  }

  drawPoint(pen, point, size) {
    const [x, y] = this.pixelOf(point);
    const outwards = this.content.worstEdge === "top" ? -size : size;
    pen.beginPath();
    if (point.kind === "diverged") {
      for (const slope of [size, -size]) {
        pen.moveTo(x - size, y - slope);
        pen.lineTo(x + size, y + slope);
      }
    } else if (this.isOffChart(point)) {
      pen.moveTo(x - size, y - outwards);
      pen.lineTo(x + size, y - outwards);
      pen.lineTo(x, y + outwards);
      pen.closePath();
    } else pen.arc(x, y, size, 0, 2 * Math.PI);
    if (point.kind === "diverged" || point.kind === "early") pen.stroke();
    else pen.fill();
    if (point.kind !== "best") return;
    pen.beginPath();
    pen.arc(x, y, size + 3, 0, 2 * Math.PI);
    pen.stroke();
  }
}
