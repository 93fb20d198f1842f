// One chart's view, and the mouse, touch and keys that change it. Plotly only draws: its own
// handlers would swallow a swipe, know no keys, and forget the zoom when a chart is drawn anew.

const HINT = matchMedia("(pointer: coarse)").matches ? "Tap to read a value. Press + to zoom." : "Point to read a value. Drag to zoom.";
const SHORTEST_DRAG = 8;

class Viewer {
  static everyDrawn = [];

  constructor(card) {
    Object.assign(this, { card, chart: DATA.items[card.dataset.item], plot: card.querySelector(".plot") });
    Object.assign(this, { type: CHART_TYPES[this.chart.type], zoom: null, cursor: null, log: false });
    const { title } = this.chart;
    const tool = (text, name, onclick) =>
      make("button", { className: "tool", ariaLabel: `${name}: ${title}`, title: name, onclick }, text);
    this.reset = tool("reset", "Reset zoom", () => this.setZoom(null));
    this.scale = tool("log", "Log scale", () => { this.log = !this.log; this.draw(); });
    this.reset.ariaDisabled = true;
    card.querySelector("figcaption").append(make("div", { className: "tools" },
      tool("+", "Zoom in", () => this.zoomBy(0.5)), this.reset, this.type.hasLogScale ? this.scale : ""));
    this.canvas = make("div", { className: "canvas", ariaHidden: true });
    this.pointer = make("div", { className: "cursor", hidden: true });
    this.readout = make("p", { className: "readout" }, HINT);
    this.legend = make("div", { className: "legend" });
    this.status = make("div", {}, this.readout, this.legend);
    this.plot.append(this.canvas, this.pointer);
    card.append(this.status);
    Object.assign(this.plot, { tabIndex: 0, role: "application", ariaRoleDescription: "chart", ariaLabel: `Chart of ${title}` });
    this.plot.setAttribute("aria-describedby", "keys");
    this.listen();
  }

  get extent() {
    const marked = (this.chart.marks ?? []).map(({ step }) => step);
    const [low, high] = this.type.extent ?? [Math.min(this.stops[0] ?? 0, ...marked), Math.max(this.stops.at(-1) ?? 0, ...marked)];
    const pad = this.type === flow ? 0.5 : (high - low) * 0.02 || 1;
    return [low - pad, high + pad];
  }

  get range() { return this.zoom ?? this.extent; }

  async draw() {
    if (!this.plot.offsetParent) return;
    if (!this.stops) Viewer.everyDrawn.push(this);
    this.stops = this.type.stops(this.chart);
    this.width = this.plot.clientWidth;
    this.reset.ariaDisabled = !this.zoom;
    this.scale.ariaPressed = this.log;
    const [traces, options] = this.type.draw(this.chart, this);
    const size = { width: this.width, height: this.plot.clientHeight };
    await Plotly.react(this.canvas, traces, { ...options, ...size }, { staticPlot: true, typesetMath: false });
    this.showCursor();
  }

  // Where Plotly has put the x-axis, in pixels from the plot's left edge.
  get span() {
    const { _offset: left, _length: length } = this.canvas._fullLayout.xaxis;
    return { left, length };
  }

  valueAt(clientX) {
    const { left, length } = this.span, [low, high] = this.range;
    const share = (clientX - this.plot.getBoundingClientRect().left - left) / length;
    return low + Math.min(Math.max(share, 0), 1) * (high - low);
  }

  showBetween(from, to) {
    const { left, length } = this.span, [low, high] = this.range;
    const pixels = (distance) => (distance / (high - low)) * length;
    this.pointer.hidden = from === null || from < low || to > high;
    Object.assign(this.pointer.style, { left: `${left + pixels(from - low)}px`, width: `${pixels(to - from)}px` });
  }

  showCursor() {
    const { chart, cursor, type } = this, read = cursor ?? (type.followsCursor ? this.stops.at(-1) : null);
    this.showBetween(cursor, cursor);
    this.readout.textContent = read === null ? HINT : type.read(chart, read);
    const entries = type.legend(chart, cursor), names = JSON.stringify(entries.map(({ name }) => name));
    if (names !== this.names) this.legend.replaceChildren(...entries.map(legendEntry));
    this.names = names;
    entries.forEach(({ name, value }, index) => {
      const button = this.legend.children[index];
      button.ariaPressed = !shared.hidden.has(name);
      button.lastChild.textContent = value;
    });
  }

  setCursor(value) {
    const cursor = value === null ? null : this.stops[nearest(this.stops, value)] ?? null;
    if (cursor === this.cursor) return;
    this.cursor = cursor;
    if (this.type.followsCursor) this.draw();
    else this.showCursor();
  }

  setZoom(range) {
    const [least, most] = this.extent, width = range && range[1] - range[0];
    if (range && width < (this.type.extent ? 0.005 : 1)) return;
    const low = range && Math.min(Math.max(range[0], least), most - width);
    this.zoom = range && width < most - least ? [low, low + width] : null;
    this.draw();
  }

  zoomBy(factor) {
    const [low, high] = this.range, middle = this.cursor ?? (low + high) / 2, half = ((high - low) * factor) / 2;
    this.setZoom([middle - half, middle + half]);
  }

  moveBy(count) {
    const [low, high] = this.range, { stops } = this;
    const index = this.cursor === null && Number.isFinite(count)
      ? nearest(stops, count > 0 ? low : high) : nearest(stops, this.cursor) + count;
    this.setCursor(stops[Math.min(Math.max(index, 0), stops.length - 1)] ?? null);
    if (this.zoom && (this.cursor < low || this.cursor > high)) this.zoomBy(1);
  }

  listen() {
    const { plot } = this, on = (name, act) => plot.addEventListener(name, (event) => this.stops && act(event));
    let start = null;
    const dragged = ({ clientX }) => (start !== null && Math.abs(clientX - start) >= SHORTEST_DRAG
      ? [this.valueAt(start), this.valueAt(clientX)].sort((a, b) => a - b) : null);
    on("pointerdown", (event) => {
      if (event.pointerType !== "mouse" || event.button) return;
      start = event.clientX;
      plot.setPointerCapture(event.pointerId);
    });
    on("pointermove", (event) => {
      if (dragged(event)) this.showBetween(...dragged(event));
      else if (event.pointerType === "mouse") this.setCursor(this.valueAt(event.clientX));
    });
    on("pointerup", (event) => {
      if (dragged(event)) this.setZoom(dragged(event));
      else this.setCursor(this.valueAt(event.clientX));
      start = null;
    });
    on("pointercancel", () => { start = null; });
    on("pointerleave", (event) => event.pointerType === "mouse" && document.activeElement !== plot && this.setCursor(null));
    on("dblclick", () => this.setZoom(null));
    on("keydown", (event) => {
      const leap = Math.ceil(this.stops.length / 20), stride = event.shiftKey ? leap : 1;
      const act = {
        ArrowLeft: () => this.moveBy(-stride), ArrowRight: () => this.moveBy(stride),
        Home: () => this.moveBy(-Infinity), End: () => this.moveBy(Infinity),
        "+": () => this.zoomBy(0.5), "=": () => this.zoomBy(0.5), "-": () => this.zoomBy(2),
        0: () => this.setZoom(null), Escape: () => this.setZoom(null),
      }[event.key];
      if (!act || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      act();
    });
    // Only the chart in focus is read aloud.
    plot.addEventListener("focus", () => { this.status.ariaLive = "polite"; });
    plot.addEventListener("blur", () => { this.status.ariaLive = null; });
  }
}

const redraw = (isStale = () => true) => Viewer.everyDrawn.filter(isStale).forEach((viewer) => viewer.draw());

function legendEntry({ name, hue, dash, faint }) {
  const swatch = make("i", { className: `${dash} ${faint ? "faint" : ""}` });
  swatch.style.color = `var(--${hue})`;
  const onclick = () => {
    if (!shared.hidden.delete(name)) shared.hidden.add(name);
    redraw(({ names }) => names?.includes(JSON.stringify(name)));
  };
  return make("button", { onclick }, swatch, make("span", {}, name), make("b"));
}
