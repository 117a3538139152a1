// Shows one step at a time. page.py says how the parts of the page refer to each other.
const all = (selector) => [...document.querySelectorAll(selector)];
const [back, next, slider, label, start] = ["back", "next", "slider", "place", "start"].map((id) =>
  document.getElementById(id),
);
const stories = all("#stories dl");
let place = 0; // Steps count from 1. At 0 the whole diagram is shown.

// For a line or a call, the steps that it takes part in.
function stepsBy(list) {
  const steps = new Map();
  stories.forEach((story, index) => {
    for (const name of story.dataset[list].split(" ")) {
      if (!steps.has(name)) steps.set(name, []);
      steps.get(name).push(index + 1);
    }
  });
  return steps;
}
const ofLine = stepsBy("lines");
const ofCall = stepsBy("calls");

// Scrolls the element's pane, and never the page. Of what is too large, the start is shown.
function reveal(element) {
  if (!element) return;
  const pane = element.closest(".pane");
  const outer = pane.getBoundingClientRect();
  const inner = element.getBoundingClientRect();
  const covered = pane.querySelector(".ranks")?.clientHeight ?? 0;
  const room = pane.clientHeight - covered;
  pane.scrollTop += inner.top - outer.top - covered - Math.max(0, room - inner.height) / 2;
  if (covered) {
    pane.scrollLeft += inner.left - outer.left - Math.max(24, pane.clientWidth - inner.width) / 2;
  }
}

function show(wanted) {
  slider.value = place = Math.max(0, Math.min(stories.length, wanted));
  back.disabled = place === 0;
  next.disabled = place === stories.length;
  const story = stories[place - 1];
  const twin = Number(story?.dataset.twin);
  label.textContent = story
    ? `${place} of ${stories.length}, ${story.dataset.sweep}`
    : `${stories.length} ${stories.length === 1 ? "step" : "steps"}`;
  start.hidden = place > 0;
  for (const other of stories) other.hidden = other !== story;
  for (const shape of all("svg [data-step]")) {
    const step = Number(shape.dataset.step);
    shape.classList.toggle("now", step === place);
    shape.classList.toggle("twin", step === twin);
    shape.classList.toggle("later", place > 0 && step > place && step !== twin);
  }
  for (const line of all("[data-line]")) {
    line.classList.toggle("lit", ofLine.get(line.dataset.line)?.includes(place) ?? false);
  }
  for (const part of [".link.now", ".link.twin", "#source .lit", "#reasons .lit"]) {
    reveal(document.querySelector(part));
  }
}

// A line or a call may have several steps, and each click goes on to the next of them.
function pick(element, steps) {
  if (!steps) return;
  element.classList.add("pickable");
  element.addEventListener("click", () => show(steps.find((step) => step > place) ?? steps[0]));
}
for (const element of all("[data-step]")) pick(element, [Number(element.dataset.step)]);
for (const element of all("[data-line]")) pick(element, ofLine.get(element.dataset.line));
for (const element of all("[data-call]")) pick(element, ofCall.get(element.dataset.call));

slider.max = stories.length;
slider.oninput = () => show(Number(slider.value));
back.onclick = () => show(place - 1);
next.onclick = () => show(place + 1);
document.onkeydown = (event) => {
  const places = { ArrowLeft: place - 1, ArrowRight: place + 1, Home: 0, End: stories.length };
  if (event.key in places && !event.altKey && !event.metaKey) {
    event.preventDefault();
    show(places[event.key]);
  }
};
show(0);
