// Draws each chart when it first comes near the window, and wires up the page's controls.

all("table.sortable").forEach(makeSortable);
all("table.brief").forEach(offerAllColumns);
all(".explorer").forEach(makeExplorer);
all(".chart figcaption span, .matrix tbody th, .tile span").forEach(breakAtSeparators);
all(".scroll").forEach(noteOverflow);

const viewers = new Map();
const nearby = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) if (isIntersecting) viewers.get(target).draw();
}, { rootMargin: "600px" });
// A model can have hundreds of layers, so theirs wait until the layer is chosen.
function addViewers() {
  for (const card of all(".chart").filter((card) => !viewers.has(card) && !card.closest("[hidden]"))) {
    viewers.set(card, new Viewer(card));
    nearby.observe(card);
  }
}
addViewers();
addEventListener("resize", () => redraw(({ plot, width }) => plot.clientWidth !== width));
addEventListener("beforeprint", () => viewers.forEach((viewer) => viewer.draw()));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => redraw());

for (const section of all("section")) {
  const name = section.querySelector("h2").textContent.replace(" results", "");
  document.querySelector("nav").append(make("a", { href: `#${encodeURIComponent(section.id)}` }, name));
}

document.getElementById("means")?.addEventListener("click", ({ target }) => {
  target.ariaPressed = shared.means = !shared.means;
  redraw();
});

const choices = all(".chooser button"), layers = all(".layer");
for (const chosen of choices) {
  chosen.addEventListener("click", () => {
    choices.forEach((button, index) => {
      button.ariaPressed = button === chosen;
      layers[index].hidden = button !== chosen;
    });
    addViewers();
  });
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
