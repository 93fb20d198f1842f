// Draws each chart when it first comes near the window, and wires up the controls.
"use strict";

const all = (selector) => [...document.querySelectorAll(selector)];
const DRAWN_AT_ONCE = 12;

async function draw(element) {
  const chart = DATA.charts[element.dataset.chart];
  const first = !element.data;
  const config = { displayModeBar: false, responsive: true, showTips: false, typesetMath: false };
  await Plotly.react(element, ...CHART_TYPES[chart.type](chart, element), config);
  if (first && chart.type === "distribution") {
    const last = lastFinite(chart);
    const show = (index) => {
      const { x, y, width } = bars(chart, Math.min(index, chart.x.length - 1));
      Plotly.restyle(element, { x: [x], y: [y], width }, 0);
    };
    element.on("plotly_hover", ({ points }) => show(points[0].pointIndex));
    element.addEventListener("mouseleave", () => show(last));
  }
}

const undrawn = () => all(".plot").filter((element) => !element.data && element.offsetParent);
const nearby = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting) continue;
    if (target.data) Plotly.Plots.resize(target).catch(() => {}); // it may be hidden again by then
    else draw(target);
  }
}, { rootMargin: "600px" });
undrawn().slice(0, DRAWN_AT_ONCE).forEach(draw);
all(".plot").forEach((element) => nearby.observe(element));
addEventListener("beforeprint", () => undrawn().forEach(draw));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () =>
  all(".plot").filter((element) => element.data).forEach(draw));

for (const section of all("section")) {
  const link = Object.assign(document.createElement("a"), { href: `#${section.id}` });
  link.textContent = section.querySelector("h2").textContent;
  document.querySelector("nav").append(link);
}

for (const button of all("button.log")) {
  button.addEventListener("click", () => {
    const element = button.closest("figure").querySelector(".plot");
    const logarithmic = element.dataset.scale !== "log";
    element.dataset.scale = logarithmic ? "log" : "linear";
    button.setAttribute("aria-pressed", logarithmic);
    draw(element);
  });
}

const choices = all(".chooser button"), layers = all(".layer");
for (const chosen of choices) {
  chosen.addEventListener("click", () => choices.forEach((button, index) => {
    button.setAttribute("aria-pressed", button === chosen);
    layers[index].hidden = button !== chosen;
  }));
}
document.querySelector(".chooser input")?.addEventListener("input", ({ target }) => {
  for (const button of choices) {
    button.hidden = !button.textContent.toLowerCase().includes(target.value.toLowerCase());
  }
});

// Enlarged pixels stay sharp, and reduced pictures smooth.
addEventListener("load", () => {
  for (const image of all("img")) image.classList.toggle("coarse", image.naturalWidth < 200);
});
