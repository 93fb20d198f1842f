// What all charts share: the data, colours, axes and labelled marks.
"use strict";

const DATA = JSON.parse(document.getElementById("data").textContent);
const HUES = 10;

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const make = (tag, properties, ...children) => {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
};
const color = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const tint = (name, alpha) =>
  `rgba(${color(name).match(/\w\w/g).map((hex) => parseInt(hex, 16))},${alpha})`;
// Plotly reads tags and entities in any label.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const indices = (list) => list.map((_, index) => index);
const whole = (number) => number.toLocaleString("en");
const figure = (value) => {
  if (value === null) return "NaN";
  const rounded = Number(value.toPrecision(4));
  return value && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e7) ? rounded.toExponential() : String(rounded);
};
const nearest = (sorted, target) => {
  const after = sorted.findIndex((value) => value >= target);
  if (after <= 0) return after ? sorted.length - 1 : 0;
  return sorted[after] - target < target - sorted[after - 1] ? after : after - 1;
};

const epochAt = (step) => DATA.epochs.find(([first, last]) => first <= step && step <= last)?.[2];
const when = (step) => `step ${whole(step)}${epochAt(step) === undefined ? "" : ` (epoch ${whole(epochAt(step))})`}`;

const axis = (options) => ({
  gridcolor: color("rule"), linecolor: color("rule"), zeroline: false, automargin: true,
  exponentformat: "e", ...options,
});
const titled = (text) => (text ? { title: { text, standoff: 6 } } : {});

function stepAxis([low, high], width, options) {
  const rough = Math.max((high - low) / Math.max(width / 95, 2), 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.8);
  const tickvals = [];
  for (let step = Math.ceil(Math.max(low, 0) / gap) * gap; step <= high; step += gap) tickvals.push(step);
  const ticktext = tickvals.map((step, index) =>
    `${index ? "" : "step "}${whole(step)}${epochAt(step) === undefined ? "" : `<br>epoch ${whole(epochAt(step))}`}`);
  return axis({
    showgrid: false, showline: true, ticks: "outside", ticklen: 3, tickcolor: color("rule"), tickangle: 0,
    tickfont: { size: 11 }, range: [low, high], tickvals, ticktext, ...options,
  });
}

function logAxis(values, text) {
  const powers = values.filter((value) => value > 0).map(Math.log10).sort((a, b) => a - b);
  const decades = powers.at(-1) - powers[0];
  // Left alone, Plotly crowds a short log axis with every digit.
  const dtick = decades > 3 ? Math.ceil(decades / 7) : decades > 0.9 ? "D2" : undefined;
  return axis({ type: "log", dtick, nticks: 5, tickformat: ".3~g", ...titled(text) });
}

const layout = (options) => ({
  paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", showlegend: false,
  font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: color("faint") },
  margin: { l: 40, r: 12, t: 6, b: 24 },
  ...options,
});
const label = (text, hue, options) => ({
  text: plain(text), showarrow: false, borderpad: 1, bgcolor: tint("card", 0.75),
  font: { color: color(hue), size: 11 }, ...options,
});

// Of many marks in one colour, the first and the last in view are labelled, above the plot.
function marks(list, [low, high]) {
  const inView = list.filter(({ step }) => low <= step && step <= high);
  const labelled = inView.flatMap((mark) => {
    const alike = inView.filter((other) => other.color === mark.color);
    if (mark === alike[0] && alike.length > 2) return { ...mark, label: `${mark.label}, and ${alike.length - 2} more` };
    return mark === alike[0] || mark === alike.at(-1) ? mark : [];
  });
  return {
    margin: { l: 40, r: 12, t: 6 + 16 * labelled.length, b: 24 },
    shapes: inView.map(({ step, color: hue }) => ({
      type: "line", layer: "below", x0: step, x1: step, yref: "paper", y0: 0, y1: 1,
      line: { color: color(hue), width: 1.2, dash: hue === "bad" ? "solid" : "dot" },
    })),
    annotations: labelled.map((mark, row) => label(mark.label, mark.color, {
      x: mark.step, yref: "paper", y: 1, yanchor: "bottom", yshift: 16 * (labelled.length - 1 - row),
      xanchor: mark.step > (low + high) / 2 ? "right" : "left",
    })),
  };
}
