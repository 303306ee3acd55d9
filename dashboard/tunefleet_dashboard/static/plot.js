// Lines and bars on a canvas, with a tip under the pointer and zoom by dragging.
// Plotly would do this, but a slow machine needs over two seconds just to load it.

const MARGIN = { left: 54, right: 12, top: 8, bottom: 34 };
/** In pixels. A canvas drops a whole line that has a point much further out. */
const FURTHEST = 1e5;

/** About `count` round values between the two. */
function ticksBetween(low, high, count, least = 0) {
  const rough = Math.max(least, (high - low) / count);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

function tickText(value) {
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(8));
  return size >= 1e6 || (size && size < 1e-3) ? Number(value.toPrecision(4)).toExponential() : String(rounded);
}

/** Cuts out the middle, since names of models and files tend to differ at their ends. */
function shortenedTo(width, text, pen) {
  const fullWidth = pen.measureText(text).width;
  if (fullWidth <= width) return text;
  const kept = Math.floor((text.length * width) / fullWidth) - 1;
  return kept < 2 ? "" : `${text.slice(0, Math.floor(kept / 2))}…${text.slice(-Math.ceil(kept / 2))}`;
}

function extent(values, padding) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  if (low > high) return [0, 1];
  const room = high - low > Math.abs(high) * 1e-9 ? (high - low) * padding : Math.abs(high) / 10 || 1;
  return [low - room, high + room];
}

/** The distance from a point to the stretch between two others, and how far along it the nearest place is, up to 1. */
function distanceToStretch([x, y], [x0, y0], [x1, y1]) {
  const [dx, dy] = [x1 - x0, y1 - y0];
  const along = Math.min(1, Math.max(0, ((x - x0) * dx + (y - y0) * dy) / (dx * dx + dy * dy) || 0));
  return [Math.hypot(x0 + along * dx - x, y0 + along * dy - y), along];
}

/**
 * It shows `lines`, each {run, x, y, bold, mayLeave, tip(index)}, or `bars`, each {run, lane, from, to, until, tip()}
 * in one of `lanes`. The y axis is not fitted to a line that `mayLeave` the chart. A bar is pale from `to` on.
 * `levels`, each {run, y, text, mayLeave}, are dashed lines across the chart.
 * `span` and `ticks`, each a pair of a value and a text, replace those of the x axis.
 * It calls `onZoom` with the range of x that has been chosen, or with null.
 */
class Plot {
  content = { lines: [], bars: [], lanes: [], levels: [] };
  range = null;

  constructor(node, onZoom = () => {}) {
    Object.assign(this, { node, onZoom, canvas: element("canvas", { role: "img" }) });
    [this.tip, this.band] = ["tip", "band"].map((kind) => element("div", { class: kind, hidden: true }));
    this.note = element("small", { class: "off-chart muted" });
    node.append(this.canvas, this.band, this.note, this.tip);
    node.plot = this;
    this.canvas.addEventListener("pointerdown", (event) => {
      this.canvas.setPointerCapture(event.pointerId);
      this.draggedFrom = event.offsetX;
    });
    this.canvas.addEventListener("pointermove", (event) => this.point(event));
    this.canvas.addEventListener("pointerup", (event) => this.release(event));
    this.canvas.addEventListener("pointerleave", () => {
      this.tip.hidden = true;
    });
    this.canvas.addEventListener("dblclick", () => {
      clearTimeout(this.opening);
      this.zoom(null);
    });
    new ResizeObserver(() => this.draw()).observe(node);
  }

  show(content) {
    this.content = { lines: [], bars: [], lanes: [], levels: [], ...content };
    this.canvas.ariaLabel = content.title;
    this.draw();
  }

  zoom(range) {
    this.range = range;
    this.draw();
    this.onZoom(range);
  }

  /** Dims all but this run. */
  focus(run) {
    this.focused = run;
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      this.draw();
    });
  }

  draw() {
    const { canvas, node } = this;
    const [width, height] = [node.clientWidth, node.clientHeight];
    if (!width) return;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    const left = Math.max(
      MARGIN.left,
      ...this.content.lanes.map((lane) => Math.min(width / 3, pen.measureText(lane).width + 12)),
    );
    this.box = { left, right: width - MARGIN.right, top: MARGIN.top, bottom: height - MARGIN.bottom };
    this.drawAxes(pen, ...this.fit());
    pen.beginPath();
    pen.rect(left, 0, width, this.box.bottom);
    pen.clip();
    this.drawLevels(pen);
    this.drawMarks(pen);
  }

  /** Sets the functions from values to pixels, and returns the ticks of both axes as pairs of a pixel and a text. */
  fit() {
    const { lines, bars, lanes, logarithmic, wholeSteps } = this.content;
    const { left, right, top, bottom } = this.box;
    const [x0, x1] =
      this.range ??
      this.content.span ??
      extent(
        [...lines.flatMap((line) => [line.x[0], line.x.at(-1)]), ...bars.flatMap((bar) => [bar.from, bar.until])],
        0.01,
      );
    const lift = (value) => (logarithmic ? Math.log10(value ?? NaN) : (value ?? NaN));
    const heightsInView = ({ x, y }) =>
      y
        .filter((_, index) => (x[index + 1] ?? x[index]) >= x0 && (x[index - 1] ?? x[index]) <= x1)
        .map(lift)
        .filter(Number.isFinite);
    const fitted = lines.filter((line) => !line.mayLeave).flatMap(heightsInView);
    const heights = fitted.length ? fitted : lines.flatMap(heightsInView);
    const fittedLevels = this.content.levels.filter((level) => !level.mayLeave).map((level) => lift(level.y));
    const [y0, y1] = lanes.length ? [lanes.length - 0.5, -0.5] : extent([...heights, ...fittedLevels], 0.05);
    this.noteOffChart(lines.filter((line) => line.mayLeave && heightsInView(line).some((y) => y < y0 || y > y1)));
    this.toX = (value) => left + ((value - x0) / (x1 - x0)) * (right - left);
    this.fromX = (pixel) => x0 + ((pixel - left) / (right - left)) * (x1 - x0);
    this.toY = (value) => bottom - ((lift(value) - y0) / (y1 - y0)) * (bottom - top);
    const yTicks = () => {
      if (!logarithmic) return ticksBetween(y0, y1, 6);
      return y1 - y0 > 2 ? ticksBetween(y0, y1, 6, 1).map((power) => 10 ** power) : ticksBetween(10 ** y0, 10 ** y1, 6);
    };
    const ticks =
      this.content.ticks?.filter(([value]) => value >= x0 && value <= x1) ??
      ticksBetween(x0, x1, (right - left) / 70, wholeSteps ? 1 : 0).map((value) => [value, tickText(value)]);
    return [
      ticks.map(([value, text]) => [this.toX(value), text]),
      lanes.length
        ? lanes.map((lane, index) => [this.toY(index), lane])
        : yTicks().map((value) => [this.toY(value), tickText(value)]),
    ];
  }

  noteOffChart(lines) {
    const runs = lines.length > 5 ? `${lines.length} runs` : lines.map((line) => `run ${line.run}`).join(", ");
    this.note.textContent = runs && `Off the chart: ${runs}`;
  }

  /** Where a line's point is drawn, or null if its value is not finite. */
  pixelOf(line, index) {
    const y = this.toY(line.y[index]);
    return Number.isFinite(y) ? [this.toX(line.x[index]), Math.max(-FURTHEST, Math.min(FURTHEST, y))] : null;
  }

  drawAxes(pen, across, up) {
    const { left, right, top, bottom } = this.box;
    const style = getComputedStyle(this.node);
    pen.fillStyle = style.getPropertyValue("--line");
    for (const [x] of across) pen.fillRect(Math.round(x), top, 1, bottom - top);
    for (const [y] of up) pen.fillRect(left, Math.round(y), right - left, 1);
    Object.assign(pen, { fillStyle: style.getPropertyValue("--muted"), textBaseline: "middle", textAlign: "center" });
    const room = this.content.ticks ? (right - left) / across.length - 4 : Infinity;
    for (const [x, text] of across) pen.fillText(shortenedTo(room, text, pen), x, bottom + 11);
    pen.fillText(this.content.unit ?? "", (left + right) / 2, bottom + 26);
    pen.textAlign = "right";
    for (const [y, text] of up) pen.fillText(text, left - 7, y, left - 8);
  }

  /** A level that is off the chart has only its text and value, at the edge. Texts stand side by side. */
  drawLevels(pen) {
    const { left, right, top, bottom } = this.box;
    let textEnd = right;
    pen.save();
    pen.setLineDash([5, 4]);
    for (const level of this.content.levels) {
      const y = this.toY(level.y);
      if (!Number.isFinite(y)) continue;
      const isOnChart = y >= top && y <= bottom;
      const arrow = y < top ? "↑" : "↓";
      const text = isOnChart ? level.text : `${arrow} ${level.text}: ${number(level.y)}`;
      pen.strokeStyle = pen.fillStyle = colour(level.run);
      pen.lineWidth = level.run === this.focused ? 2.8 : 1.2;
      if (isOnChart) pen.stroke(new Path2D(`M${left} ${y}H${right}`));
      const beside = y < top + 16 ? y + 9 : y - 8;
      pen.fillText(text, textEnd, Math.max(top + 6, Math.min(bottom - 7, beside)));
      textEnd -= pen.measureText(text).width + 10;
    }
    pen.restore();
  }

  drawMarks(pen) {
    const { lines, bars } = this.content;
    const marks = [...lines, ...bars];
    const dims = marks.some((mark) => mark.run === this.focused);
    const isOnTop = (mark) => (dims ? mark.run === this.focused : Boolean(mark.bold));
    const thinWidth = lines.length > 32 ? 1 : 1.6;
    pen.lineJoin = "round";
    for (const mark of marks.sort((one, other) => isOnTop(one) - isOnTop(other))) {
      pen.strokeStyle = pen.fillStyle = colour(mark.run);
      pen.globalAlpha = dims && !isOnTop(mark) ? 0.15 : 1;
      pen.lineWidth = isOnTop(mark) ? 2.8 : thinWidth;
      if (mark.x) this.drawLine(pen, mark, mark.x.length <= (lines.length > 32 ? 1 : 12));
      else this.drawBar(pen, mark);
    }
  }

  drawBar(pen, { lane, from, to, until }) {
    for (const end of [to, until]) {
      pen.fillRect(this.toX(from), this.toY(lane) - 9, Math.max(1, this.toX(end) - this.toX(from)), 18);
      pen.globalAlpha *= 0.4;
    }
  }

  /** A value that is not finite leaves a gap. */
  drawLine(pen, line, dotted) {
    const [path, dots] = [new Path2D(), new Path2D()];
    let previous = null;
    for (const index of line.x.keys()) {
      const pixel = this.pixelOf(line, index);
      if (pixel && previous) path.lineTo(...pixel);
      else if (pixel) path.moveTo(...pixel);
      if (pixel && dotted) dots.roundRect(pixel[0] - 2.7, pixel[1] - 2.7, 5.4, 5.4, 2.7);
      previous = pixel;
    }
    pen.stroke(path);
    pen.fill(dots);
  }

  /** The run and the tip of what is nearest to the pointer, if anything is near. */
  markAt({ offsetX: x, offsetY: y }) {
    const bar = this.content.bars.findLast(
      (each) => Math.abs(this.toY(each.lane) - y) < 12 && this.toX(each.from) - 2 < x && x < this.toX(each.until) + 2,
    );
    let [nearest, least] = [bar && [bar.run, bar.tip], 40];
    for (const line of this.content.lines) {
      let previous = null;
      for (const index of line.x.keys()) {
        const pixel = this.pixelOf(line, index);
        if (pixel) {
          const [distance, along] = distanceToStretch([x, y], pixel, previous ?? pixel);
          if (distance < least)
            [nearest, least] = [[line.run, () => line.tip(along > 0.5 ? index - 1 : index)], distance];
        }
        previous = pixel;
      }
    }
    return nearest ?? [];
  }

  point(event) {
    const { offsetX: x, offsetY: y } = event;
    const isDragging = event.buttons && Math.abs(x - this.draggedFrom) > 5;
    const [run, text] = isDragging ? [] : this.markAt(event);
    [this.band.hidden, this.tip.hidden] = [!isDragging, !run];
    Object.assign(this.band.style, {
      left: `${Math.min(x, this.draggedFrom)}px`,
      width: `${Math.abs(x - this.draggedFrom)}px`,
    });
    if (!run) return;
    this.tip.replaceChildren(element("b", { style: `color: ${colour(run)}` }, `Run ${run} `), text());
    const left =
      x + 14 + this.tip.offsetWidth < this.node.clientWidth ? x + 14 : Math.max(0, x - 14 - this.tip.offsetWidth);
    Object.assign(this.tip.style, { left: `${left}px`, top: `${y - this.tip.offsetHeight - 8}px` });
  }

  release(event) {
    const [run] = this.markAt(event);
    const wasDragging = !this.band.hidden;
    this.band.hidden = true;
    clearTimeout(this.opening);
    if (wasDragging) this.zoom([this.draggedFrom, event.offsetX].sort((a, b) => a - b).map(this.fromX));
    else if (run) this.opening = setTimeout(() => openRun(run), 300); // Unless it is half of a double click.
  }
}
