// Each type of chart. `stops` are the x values that can be read, `read` words one of them, `legend`
// lists the series, and `draw` returns Plotly's traces and layout for a view.

const shared = { hidden: new Set(), means: false };
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];

const linesOf = (chart) => (shared.means && chart.means?.length ? chart.means : chart.lines);
const shownLines = (chart) => linesOf(chart).filter(({ name }) => !shared.hidden.has(name));
const hueOf = ({ role, hue }) => (hue === undefined ? { raw: "train" }[role] ?? role : `hue${hue % HUES}`);
function dashOf(line, chart) {
  const alike = linesOf(chart).filter(({ role }) => role === line.role);
  const index = line.role ? alike.indexOf(line) : (line.dash ?? 0) + Math.floor(line.hue / HUES);
  return DASHES[index % DASHES.length];
}

// Plotly fits the y-axis to all that it is given, so it is given what is in view.
function traces(line, chart, [low, high]) {
  const start = Math.max(line.x.findLastIndex((x) => x <= low), 0);
  const end = line.x.findIndex((x) => x >= high) + 1 || undefined;
  const [x, y, spread, sizes] = [line.x, line.y, line.spread, line.sizes].map((list) => list?.slice(start, end));
  const hue = hueOf(line), isLone = (index) => (y[index - 1] ?? null) === null && (y[index + 1] ?? null) === null;
  const edge = (sign) => ({
    x, y: y.map((value, index) => (value === null ? null : value + sign * spread[index])),
    mode: "lines", line: { width: 0 }, ...(sign > 0 && { fill: "tonexty", fillcolor: tint(hue, 0.18) }),
  });
  const dotted = x.length <= 40 && line.role !== "raw";
  return [...(spread ? [edge(-1), edge(1)] : []), {
    x, y, opacity: line.role === "raw" ? 0.3 : 1,
    mode: dotted || y.some((value, index) => value !== null && isLone(index)) ? "lines+markers" : "lines",
    marker: {
      size: sizes ?? y.map((_, index) => (dotted || isLone(index) ? 5 : 0)), color: color(hue), opacity: 1, line: { width: 0 },
    },
    line: { color: color(hue), width: { raw: 1, epoch: 1.2 }[line.role] ?? 1.8, dash: dashOf(line, chart) },
  }];
}

const curves = {
  hasLogScale: true,
  stops: (chart) => [...new Set(linesOf(chart).flatMap(({ x }) => x))].sort((a, b) => a - b),
  read: (chart, step) => [when(step), ...chart.marks.filter((mark) => mark.step === step).map((mark) => mark.label)].join(": "),
  legend: (chart, step) => linesOf(chart).map((line) => {
    const index = nearest(line.x, step), at = line.x[index];
    const known = step !== null && line.x[0] <= step && step <= line.x.at(-1);
    const spread = line.spread ? ` ± ${figure(line.spread[index])}` : "";
    const value = known ? `${at === step ? "" : "≈"}${figure(line.y[index])}${spread}` : "";
    return { name: line.name, hue: hueOf(line), dash: dashOf(line, chart), faint: line.role === "raw", value };
  }),
  draw(chart, { range, width, log }) {
    const drawn = shownLines(chart).flatMap((line) => traces(line, chart, range));
    const marked = marks(chart.marks, range), { reference } = chart;
    if (reference && !(log && reference.value <= 0)) {
      const { value } = reference, line = { color: color("faint"), width: 1.2, dash: "dash" };
      drawn.push({ x: range, y: [value, value], mode: "lines", line });
      const isHighest = drawn.every(({ y }) => y.every((other) => other <= value));
      marked.annotations.push(label(reference.label, "faint", {
        xref: "paper", x: 0.5, y: log ? Math.log10(value) : value, yanchor: isHighest ? "top" : "bottom",
      }));
    }
    const isEmpty = drawn.every(({ y }) => y.every((value) => value === null));
    if (isEmpty && drawn.length) marked.annotations.push(label("no finite values", "bad", { xref: "paper", yref: "paper", x: 0.5, y: 0.5 }));
    const yaxis = log ? logAxis(drawn.flatMap(({ y }) => y), "log scale") : axis({ type: "linear", nticks: 6 });
    return [drawn, layout({ ...marked, xaxis: stepAxis(range, width), yaxis: { ...yaxis, visible: !isEmpty } })];
  },
};

const shares = {
  extent: [0, 1],
  stops: curves.stops,
  read: (chart, x) => chart.notes[chart.lines[0].x.indexOf(x)],
  legend: (chart) => (chart.lines.length > 1 ? curves.legend(chart, null) : []),
  draw(chart, { range }) {
    const drawn = shownLines(chart).flatMap((line) => traces(line, chart, range));
    const annotations = [];
    if (chart.diagonal) {
      const x = range[0] * 0.7 + range[1] * 0.3;
      drawn.unshift({ x: range, y: range, mode: "lines", line: { color: color("faint"), width: 1, dash: "dash" } });
      annotations.push(label(chart.diagonal, "faint", { x, y: x, xanchor: "left", yanchor: "top" }));
    }
    return [drawn, layout({
      annotations, xaxis: axis({ range, showline: true, ...titled(chart.x_title) }),
      yaxis: axis({ tickformat: ".1~%", ...titled(chart.diagonal && "accuracy") }),
    })];
  },
};

const distribution = {
  followsCursor: true,
  stops: (chart) => chart.x,
  read(chart, step) {
    const index = chart.x.indexOf(step), [low, , , median, , , high] = chart.quantiles.map((level) => level[index]);
    const values = median === null ? "" : `median ${figure(median)}, from ${figure(low)} to ${figure(high)}`;
    return `${when(step)}: ${[chart.notes[index], values].filter(Boolean).join("; ") || "empty"}`;
  },
  legend: () => [],
  draw(chart, { range, width, cursor }) {
    const kind = chart.title.split("/")[0];
    const hue = { gradients: "val", activations: "test", updates: "epoch" }[kind] ?? "train";
    // A single step has no width, so its bands are drawn across the chart.
    const single = chart.x.length === 1, x = single ? range : chart.x;
    const level = (index) => (single ? x.map(() => chart.quantiles[index][0]) : chart.quantiles[index]);
    const edge = (index) => ({ x, y: level(index), mode: "lines", line: { width: 0 } });
    const band = (index) => [edge(index), { ...edge(6 - index), fill: "tonexty", fillcolor: tint(hue, 0.1 + 0.07 * index) }];
    const median = { x, y: level(3), mode: "lines+markers", line: { color: color(hue), width: 1.6 }, marker: { size: 3 } };

    const step = cursor ?? chart.x.at(-1), chosen = chart.x.indexOf(step);
    const [from, to, heights, isLog, isSound] = chart.bars[chosen], bin = (to - from) / heights.length;
    const side = {
      type: "bar", orientation: "h", xaxis: "x2", x: heights, y: heights.map((_, index) => from + (index + 0.5) * bin),
      width: bin, marker: { color: tint(isSound ? hue : "bad", 0.75), line: { width: 0 } },
    };
    const inView = (_, index) => single || index === chosen || (range[0] <= x[index] && x[index] <= range[1]);
    const values = [...level(0).filter(inView), ...level(6).filter(inView)].filter((value) => value !== null);
    const [low, high] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 0];
    const pad = (high - low) * 0.05 || Math.abs(high) * 0.1 || 1;
    const marked = marks(chart.marks, range), beside = { xref: "paper", yref: "paper", x: 1, xanchor: "right" };
    for (const note of marked.annotations) note.yshift += 16;
    marked.annotations.push(label(`step ${whole(step)}`, isSound ? "ink" : "bad", { ...beside, y: 1, yanchor: "bottom" }));
    const below = heights.some(Boolean) ? `${isLog ? "log " : ""}count` : isSound ? "empty" : "all NaN";
    marked.annotations.push(label(below, isSound ? "faint" : "bad", { ...beside, y: 0, yanchor: "top" }));
    return [[side, ...band(0), ...band(1), ...band(2), median], layout({
      ...marked, margin: { ...marked.margin, r: 4, t: marked.margin.t + 16 },
      xaxis: stepAxis(range, width * 0.7, { domain: [0, 0.76] }),
      xaxis2: { domain: [0.8, 1], visible: false, range: [0, 100] },
      yaxis: axis({ nticks: 5, range: [low - pad, high + pad], ...titled(chart.y_title) }),
    })];
  },
};

function flowSeries({ checks }) {
  const last = checks.at(-1), rms = (check) => `RMS at ${when(check.step)}`;
  return [
    ...checks.slice(0, -1).map((check) => ({ name: rms(check), y: check.rms, hue: "faint", dash: "dot" })),
    { name: rms(last), y: last.rms, hue: "train", dash: "solid" },
    { name: "largest element", y: last.max, hue: "val", dash: "dot", mode: "markers" },
  ];
}

const flow = {
  stops: (chart) => indices(chart.layers),
  read: (chart, index) => chart.layers[index],
  legend: (chart, index) => flowSeries(chart).map((series) => ({
    ...series, value: index === null ? "" : series.y[index] === null ? "none or NaN" : figure(series.y[index]),
  })),
  draw(chart, { range, width }) {
    const x = indices(chart.layers).filter((index) => range[0] <= index && index <= range[1]);
    const drawn = flowSeries(chart).filter(({ name }) => !shared.hidden.has(name)).map(({ y, hue, dash, mode }) => ({
      x, y: x.map((index) => y[index] || null), mode: mode ?? "lines+markers",
      line: { color: color(hue), dash, width: 1.6 }, marker: { size: x.length > 60 ? 4 : 7, symbol: mode ? "diamond" : "circle" },
    }));
    const yaxis = logAxis(drawn.flatMap(({ y }) => y), "gradient size (log scale)");
    // A log axis has no place for these, and they are the ones to see.
    const missing = x.filter((index) => !chart.checks.at(-1).rms[index]), annotations = [];
    if (missing.length) {
      const marker = { color: color("bad"), symbol: "x", size: 9 };
      drawn.push({ x: missing, y: missing.map(() => 0.04), yaxis: "y2", mode: "markers", marker });
      annotations.push(label("no gradient, or NaN", "bad", {
        x: missing[0], yref: "paper", y: 0.08, yanchor: "bottom", xanchor: missing[0] > (range[0] + range[1]) / 2 ? "right" : "left",
      }));
    }
    const tickvals = x.filter((_, place) => place % Math.ceil(x.length / (width / 24)) === 0);
    const ticktext = tickvals.map((index) => plain(chart.labels[index]));
    return [drawn, layout({
      annotations, yaxis, yaxis2: { overlaying: "y", range: [0, 1], visible: false },
      xaxis: axis({ showgrid: false, showline: true, range, ticklabeloverflow: "allow", tickvals, ticktext }),
    })];
  },
};

const CHART_TYPES = { curves, shares, distribution, flow };
