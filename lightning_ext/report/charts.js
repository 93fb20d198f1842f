// One function for each type of chart. Each returns Plotly's traces and layout.
"use strict";

const DATA = JSON.parse(document.getElementById("data").textContent);

const color = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const tint = (name, alpha) =>
  `rgba(${color(name).match(/\w\w/g).map((hex) => parseInt(hex, 16))},${alpha})`;
// Plotly reads tags and entities in any label. Users' text never goes into a hovertemplate itself.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const brief = (text, most) => plain(text.length > most ? `…${text.slice(1 - most)}` : text);
const indices = (list) => list.map((_, index) => index);

const axis = (options) => ({
  gridcolor: color("rule"), linecolor: color("rule"), zeroline: false, automargin: true,
  exponentformat: "e", ...options,
});
const stepAxis = (options) => axis({
  showgrid: false, showline: true, exponentformat: "SI", hoverformat: ",d", nticks: 8,
  spikecolor: color("faint"), spikethickness: -2, spikedash: "dot", ...options,
});
function logAxis(traces) {
  const powers = traces.flatMap(({ y }) => y).filter((value) => value > 0).map(Math.log10);
  const decades = Math.max(...powers) - Math.min(...powers);
  // Left alone, Plotly crowds a short log axis with every digit.
  const dtick = decades > 3 ? Math.ceil(decades / 7) : decades > 0.9 ? "D2" : undefined;
  return axis({ type: "log", dtick, nticks: 5, tickformat: ".3~g" });
}
const layout = (options) => ({
  paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)",
  font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: color("faint") },
  margin: { l: 40, r: 8, t: 8, b: 24 },
  legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
  hoverlabel: { bgcolor: color("card"), bordercolor: color("rule"), font: { color: color("ink") }, namelength: -1 },
  ...options,
});
const upright = (step, name, dash) => ({
  type: "line", layer: "below", x0: step, x1: step, yref: "paper", y0: 0, y1: 1,
  line: { color: color(name), width: 1.2, dash },
});
const faults = (steps) => steps.map((step) => upright(step, "bad", "solid"));

function curves(chart, element) {
  const seen = {};
  const traces = chart.lines.map(({ name, role, x, y }) => {
    const repeat = (seen[role] = (seen[role] ?? -1) + 1);
    const stroke = color(role === "raw" ? "train" : role);
    return {
      name: plain(name), x, y, hovertemplate: "%{y:.5~g}", opacity: role === "raw" ? 0.3 : 1,
      mode: x.length <= 40 && role !== "raw" ? "lines+markers" : "lines",
      marker: { size: 5, color: stroke },
      line: {
        color: stroke, width: { raw: 1, epoch: 1.2 }[role] ?? 2,
        dash: ["solid", "dash", "dot", "dashdot"][repeat % 4],
      },
    };
  });
  const main = element.classList.contains("tall");
  const shapes = faults(chart.lines.flatMap((line) => line.bad));
  const annotations = [];
  if (DATA.checkpoint && !element.closest(".layer")) {
    const { step, title } = DATA.checkpoint;
    const last = Math.max(...chart.lines.map((line) => line.x.at(-1)));
    shapes.push(upright(step, "test", "dot"));
    if (main) annotations.push({
      x: step, yref: "paper", y: 1, text: title, showarrow: false, borderpad: 5,
      xanchor: step > last / 2 ? "right" : "left", yanchor: "top", font: { color: color("test") },
    });
  }
  return [traces, layout({
    shapes, annotations, hovermode: "x unified", showlegend: chart.lines.length > 1,
    xaxis: stepAxis(main ? { title: { text: "step", standoff: 4 } } : {}),
    yaxis: element.dataset.scale === "log" ? logAxis(traces) : axis({ type: "linear", nticks: main ? 8 : 5 }),
  })];
}

const lastFinite = (chart) => Math.max(0, chart.quantiles[3].findLastIndex((median) => median !== null));

function bars(chart, index) {
  const [low, high, heights] = chart.bars[index];
  const width = (high - low) / heights.length;
  return { x: heights, y: heights.map((_, bin) => low + (bin + 0.5) * width), width };
}

function distribution(chart) {
  const kind = chart.title.split("/")[0];
  const hue = { gradients: "val", activations: "test", updates: "epoch" }[kind] ?? "train";
  // A single step has no width, so its bands are drawn across one.
  const single = chart.x.length === 1;
  const x = single ? [chart.x[0] - 0.5, chart.x[0] + 0.5] : chart.x;
  const level = (index) => (single ? x.map(() => chart.quantiles[index][0]) : chart.quantiles[index]);
  const edge = (index) => ({ x, y: level(index), mode: "lines", line: { width: 0 }, hoverinfo: "skip" });
  const band = (index) => [edge(index), { ...edge(6 - index), fill: "tonexty", fillcolor: tint(hue, 0.1 + 0.07 * index) }];
  const median = {
    x, y: level(3), mode: "lines", line: { color: color(hue), width: 1.6 },
    customdata: indices(x).map((index) => [level(0)[index], level(6)[index]]),
    hovertemplate: "step %{x}<br>median %{y:.3~g}<br>%{customdata[0]:.3~g} to %{customdata[1]:.3~g}<extra></extra>",
  };
  const side = {
    type: "bar", orientation: "h", xaxis: "x2", hoverinfo: "skip",
    marker: { color: tint(hue, 0.75), line: { width: 0 } }, ...bars(chart, lastFinite(chart)),
  };
  const values = [...level(0), ...level(6)].filter((value) => value !== null);
  const [low, high] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 0];
  const pad = (high - low) * 0.05 || Math.abs(high) * 0.1 || 1;
  return [[side, ...band(0), ...band(1), ...band(2), median], layout({
    showlegend: false, hovermode: "x", shapes: faults(chart.bad.slice(0, 1)),
    xaxis: stepAxis({ domain: [0, 0.83], nticks: 5, ...(single && { tickvals: chart.x }) }),
    xaxis2: { domain: [0.85, 1], visible: false, fixedrange: true, range: [0, 100] },
    yaxis: axis({ nticks: 5, range: [low - pad, high + pad] }),
  })];
}

function flow({ layers, checks }) {
  const x = indices(layers), text = layers.map(plain), last = checks.at(-1);
  const series = (y, name, style) => ({
    x, y: y.map((value) => value || null), text, name, mode: "lines+markers",
    hovertemplate: "%{text}<br>%{y:.3~g}", ...style,
  });
  const at = (check) => `at step ${check.step.toLocaleString("en")}`;
  const size = layers.length > 60 ? 4 : 8;
  const traces = [
    ...checks.slice(0, -1).map((check) => series(check.rms, `rms ${at(check)}`, {
      line: { color: tint("faint", 0.55), width: 1.2, dash: "dot" }, marker: { size: size * 0.7 },
    })),
    series(last.rms, `rms ${at(last)}`, { line: { color: color("train") }, marker: { size } }),
    series(last.max, "largest element", { mode: "markers", marker: { color: color("val"), symbol: "diamond", size: size * 0.8 } }),
  ];
  // A log axis has no place for these, and they are the ones to see.
  const missing = x.filter((index) => !last.rms[index]);
  if (missing.length) traces.push({
    x: missing, y: missing.map(() => 0.04), yaxis: "y2", text: missing.map((index) => text[index]),
    name: "zero, missing or not finite", mode: "markers", hovertemplate: "%{text}",
    marker: { color: color("bad"), symbol: "x", size: 9 },
  });
  const tickvals = x.filter((index) => index % Math.ceil(layers.length / 40) === 0);
  return [traces, layout({
    xaxis: axis({
      showgrid: false, showline: true, range: [-0.5, layers.length - 0.5], ticklabeloverflow: "allow",
      tickvals, ticktext: tickvals.map((index) => brief(layers[index], 28)),
    }),
    yaxis: logAxis(traces.slice(0, checks.length + 1)),
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  })];
}

function confusion({ classes, counts, totals }) {
  const ticks = indices(classes);
  const shares = counts.map((row, label) => row.map((count) => count / (totals[label] || 1)));
  const named = (text) => axis({
    showgrid: false, tickvals: ticks, ticktext: classes.map((name) => brief(name, 22)),
    title: { text, standoff: 8 }, ticks: "", tickfont: { size: classes.length > 25 ? 10 : 12 },
  });
  // Right answers are above zero and mistakes below. The root keeps rare mistakes visible.
  const z = shares.map((row, label) => row.map((share, guess) => Math.sqrt(share) * (label === guess ? 1 : -1)));
  const trace = {
    type: "heatmap", x: ticks, y: ticks, z, zmin: -1, zmax: 1, xgap: 2, ygap: 2, showscale: false,
    colorscale: [[0, color("bad")], [0.5, color("page")], [1, color("train")]],
    text: counts.map((row) => row.map((count) => (count ? String(count) : ""))),
    texttemplate: "%{text}", textfont: { size: classes.length > 25 ? 9 : 12 }, hoverinfo: "text",
    hovertext: counts.map((row, label) => row.map((count, guess) =>
      `${plain(classes[label])} predicted as ${plain(classes[guess])}<br>${count} (${(100 * shares[label][guess]).toFixed(1)}% of the label)`)),
  };
  return [[trace], layout({ xaxis: named("predicted"), yaxis: { ...named("label"), autorange: "reversed" } })];
}

const CHART_TYPES = { curves, distribution, flow, confusion };
