// Names reach the page only as text: nothing here builds HTML from a string.

const CLASS_KEYS = [..."1234567890abcdefhijklmopqtvwxyz"]; // without the commands' letters
const PAGE = 60;
const GRIDS = ["predicted", "examples"];

const $ = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;
const number = (count) => count.toLocaleString("en");

let state = null;
let turn = Promise.resolve();
const keys = new Map(); // a class keeps its key for as long as it exists
const review = { name: "", limit: PAGE, selected: null, predicted: [], examples: [], held: false };

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Rebuilds only what has changed, so that a button is not replaced in the middle of a click. */
function fill(parent, data, make) {
  const signature = JSON.stringify(data);
  if (parent.signature !== signature) parent.replaceChildren(...data.map(make));
  parent.signature = signature;
}

function notify(text, refused = false) {
  Object.assign($("notice"), { textContent: text, className: refused ? "refused" : "" });
}

// Talking to the server

/** Actions run in order, each on the state that the last one left, however fast the keys are pressed. */
function inTurn(action) {
  turn = turn.then(action).catch((error) => {
    console.warn(error);
    $("problem").hidden = false;
    $("problem").textContent = "The server does not answer. Run cdfsl label again, and open the address that it prints.";
  });
  return turn;
}

async function send(action, fields = {}) {
  const view = { reviewed: review.name, limit: review.limit, held: tiles() };
  const response = await fetch(action, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...view, ...fields }),
  });
  state = await response.json();
  if (state.refusal) notify(state.refusal, true);
  render();
  return response.ok;
}

async function poll() {
  await inTurn(() => send("state"));
  const waiting = state && (!state.settled || (!state.queue.length && !state.exhausted));
  setTimeout(poll, waiting ? 250 : 800);
}

// Actions

const tiles = () => [...review.predicted, ...review.examples];
const target = () => (review.name ? review.selected : state.queue[0]) ?? null;

async function label(image, name) {
  if (image === null || name === undefined) return false;
  const file = state.images[image].name;
  review.held = Boolean(review.name);
  const saved = await send("label", { image, label: name });
  if (saved) notify(name ? `Saved ${file} as ${name}` : `Took the label from ${file}`);
  if (saved && review.name && review.selected === image) move(1);
  return saved;
}

const confirm = () => label(target(), review.name || state.images[target()]?.guesses[0]?.name);

async function skip() {
  if (review.name) move(1);
  else if (target() !== null && (await send("skip", { image: target() }))) notify("Skipped");
}

async function undo() {
  if (await send("undo")) notify("Undone");
}

function open(name) {
  Object.assign(review, { name, limit: PAGE, selected: null, predicted: [], examples: [], held: false });
  document.querySelector("main").scrollTop = 0;
  return sortAgain();
}

async function sortAgain() {
  Object.assign(review, { selected: null, held: false });
  await send("state");
  takeOrder();
  render();
}

function openNeighbour(step) {
  const names = [...keys.keys()];
  const place = review.name ? names.indexOf(review.name) + step : 0;
  return open(names.at(place % names.length) ?? "");
}

function move(step) {
  const all = tiles();
  const place = review.selected === null ? 0 : all.indexOf(review.selected) + step;
  select(all[Math.max(0, Math.min(place, all.length - 1))] ?? null);
  document.querySelector(".selected")?.scrollIntoView({ block: "nearest" });
}

function select(image) {
  Object.assign(review, { selected: image, held: image !== null });
  render();
}

async function showMore() {
  review.limit += PAGE;
  review.held = true;
  await send("state");
  for (const grid of GRIDS) {
    const shown = new Set(tiles());
    review[grid].push(...state[grid].filter((image) => !shown.has(image)));
  }
  render();
}

// Drawing

function render() {
  assignKeys();
  if (review.name && !keys.has(review.name)) Object.assign(review, { name: "", predicted: [], examples: [] });
  const problem = state.tableProblem && `${state.tableProblem}\nLabelling can go on once the file is mended.`;
  Object.assign($("problem"), { textContent: problem || state.problem, hidden: !(problem || state.problem) });
  $("progress").textContent = `${number(state.total - state.unlabelled)} of ${number(state.total)} labelled in ${state.file}`;
  $("undo").disabled = !state.undoable;
  $("to-review").disabled = !keys.size;
  $("to-label").ariaCurrent = $("review").hidden = !review.name;
  $("to-review").ariaCurrent = $("labelling").hidden = Boolean(review.name);
  renderAccuracy();
  renderClasses();
  if (review.name) renderReview();
  else renderCurrent();
}

function assignKeys() {
  const names = new Set(state.classes.map(({ name }) => name));
  for (const name of keys.keys()) if (!names.has(name)) keys.delete(name);
  const free = CLASS_KEYS.filter((key) => ![...keys.values()].includes(key));
  for (const name of names) if (!keys.has(name)) keys.set(name, free.shift() ?? "");
}

function renderAccuracy() {
  const found = state.accuracy;
  $("updating").hidden = state.settled;
  $("span").hidden = $("point").hidden = !found;
  $("figure").textContent = found ? percent(found.accuracy / 100) : "–";
  $("interval").textContent = found ? `95% interval ${Math.round(found.low)} to ${Math.round(found.high)}` : "";
  if (found) {
    Object.assign($("span").style, { left: `${found.low}%`, right: `${100 - found.high}%` });
    $("point").style.left = `${found.accuracy}%`;
    const untested = found.untested.length ? ` Classes with one label are left out (${found.untested.length}).` : "";
    $("basis").textContent = `From ${number(found.tried)} labels, each held out in turn.${untested}`;
  } else {
    $("basis").textContent = state.transductive
      ? "Labels cannot test a transductive classifier."
      : "It needs two classes, and two labels in one.";
  }
}

const keycap = (key) => element("kbd", {}, key.toUpperCase());
const text = (className, content) => element("span", { className, title: content }, content);

function renderClasses() {
  const byName = new Map(state.classes.map((counts) => [counts.name, counts]));
  const buttons = $("classes").children;
  fill($("classes"), [...keys], ([name, key]) => {
    const onclick = () => inTurn(() => (review.name ? open(name) : label(target(), name)));
    return element("button", { onclick }, keycap(key), text("name", name), text("soft", ""));
  });
  [...keys.keys()].forEach((name, place) => {
    const { labelled, predicted } = byName.get(name);
    buttons[place].lastChild.textContent = `${number(labelled)} + ${number(predicted)}`;
    buttons[place].ariaCurrent = name === review.name;
  });
  fill($("names"), [...keys.keys()], (value) => element("option", { value }));
}

function renderCurrent() {
  const [current, ...upcoming] = state.queue;
  const idle = current === undefined;
  $("current").hidden = $("choices").hidden = idle;
  $("idle").hidden = !idle;
  $("idle").textContent = state.exhausted ? "Every image is labelled, skipped or a copy." : "Choosing images…";
  fill($("upcoming"), upcoming, (image) => element("img", { src: `small/${image}`, alt: "" }));
  if (idle) return;
  const { name, guesses } = state.images[current];
  if ($("picture").getAttribute("src") !== `large/${current}`) {
    // A new element, so that the last image never stands in for this one while it loads.
    $("picture").replaceWith(element("img", { id: "picture", src: `large/${current}`, alt: "The image to label" }));
    if (upcoming.length) new Image().src = `large/${upcoming[0]}`;
  }
  $("caption").textContent = name;
  const hint = keys.size ? "Press a class's key, or N for a new class." : "Type this image's class, then press Enter.";
  fill($("guesses"), guesses.length ? guesses : [hint], (guess, place) => {
    if (guess === hint) return text("soft", hint);
    const button = element("button", { className: "outlined", onclick: () => inTurn(() => label(target(), guess.name)) });
    const key = place ? keycap(keys.get(guess.name)) : element("kbd", {}, "Enter");
    button.append(text("name", guess.name), text("soft", percent(guess.probability)), key);
    return button;
  });
}

function takeOrder() {
  for (const grid of GRIDS) review[grid] = [...state[grid]];
}

/** Tiles stay where they are while the user works among them, so that a click never lands on another image. */
function renderReview() {
  if (!review.held && !document.querySelector(".grid:hover, .grid select:focus")) takeOrder();
  $("reviewed").textContent = review.name;
  $("more").hidden = !state.more;
  $("sort").disabled = GRIDS.every((grid) => String(review[grid]) === String(state[grid]));
  for (const grid of GRIDS) {
    fill($(grid), review[grid], makeTile);
    review[grid].forEach((image, place) => updateTile($(grid).children[place], image));
  }
}

function makeTile(image) {
  const tile = $("tile").content.firstElementChild.cloneNode(true);
  const [picture, yes, rival, others] = tile.querySelectorAll("img, button, select");
  const choose = (name) => inTurn(() => label(image, name));
  Object.assign(picture, { src: `small/${image}`, onclick: () => select(image) });
  yes.onclick = () => choose(review.name);
  rival.onclick = () => choose(rival.value);
  others.onchange = () => {
    choose(others.value);
    others.selectedIndex = -1;
    others.blur();
  };
  return tile;
}

function updateTile(tile, image) {
  const { name, label: given, guesses } = state.images[image];
  const [badge, yes, rival, others] = tile.querySelectorAll(".badge, button, select");
  const answer = given ?? guesses[0]?.name;
  const moved = answer !== review.name;
  tile.title = name;
  tile.classList.toggle("selected", image === review.selected);
  tile.classList.toggle("labelled", given !== null);
  tile.classList.toggle("moved", moved);
  const guess = guesses.length ? `${moved ? answer : ""} ${percent(guesses[0].probability)}`.trim() : "";
  badge.textContent = given ?? guess;
  Object.assign(yes, { title: `It is ${review.name}`, disabled: given === review.name });
  const second = guesses.find((other) => other.name !== review.name)?.name ?? "";
  if (!rival.value || !tile.matches(":hover")) {
    Object.assign(rival, { value: second, textContent: second && `→ ${second}`, title: `It is ${second}` });
  }
  rival.disabled = !rival.value;
  fill(others, [...keys.keys(), ""], (value) => element("option", { value }, value || "No label"));
  if (others !== document.activeElement) others.selectedIndex = -1;
}

// Input

const columns = () => getComputedStyle($("predicted")).gridTemplateColumns.split(" ").length;
const inReview = (action) => () => review.name && action();
const COMMANDS = new Map(
  Object.entries({
    enter: confirm,
    s: skip,
    u: undo,
    g: () => (review.name ? open("") : openNeighbour(0)),
    r: inReview(sortAgain),
    "[": () => openNeighbour(-1),
    "]": () => openNeighbour(1),
    delete: inReview(() => label(target(), "")),
    backspace: inReview(() => label(target(), "")),
    arrowleft: inReview(() => move(-1)),
    arrowright: inReview(() => move(1)),
    arrowup: inReview(() => move(-columns())),
    arrowdown: inReview(() => move(columns())),
  }),
);

document.addEventListener("keydown", (event) => {
  let key = event.key?.toLowerCase();
  if (key === "escape") document.activeElement.blur();
  if (!state || event.target.matches("input, select") || (key === "enter" && event.target.matches("button"))) return;
  if ((event.ctrlKey || event.metaKey) && key === "z") key = "u";
  else if ((event.ctrlKey || event.metaKey || event.altKey) && !"[]".includes(key)) return;
  if (key !== "n" && !COMMANDS.has(key) && !CLASS_KEYS.includes(key)) return;
  event.preventDefault();
  if (event.repeat && !key.startsWith("arrow")) return; // a key that is held down labels one image
  if (key === "n") $("name").focus();
  else inTurn(COMMANDS.get(key) ?? (() => label(target(), [...keys].find(([, own]) => own === key)?.[0])));
});

// After a click, Enter goes on confirming, and does not press that button again.
document.addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());

$("naming").onsubmit = (event) => {
  event.preventDefault();
  const name = $("name").value.trim();
  $("name").value = "";
  $("name").blur();
  if (name) inTurn(() => (target() === null ? notify("Choose an image first.", true) : label(target(), name)));
};

const clicks = { undo, skip, sort: sortAgain, more: showMore, "to-label": () => open(""), "to-review": () => openNeighbour(0) };
for (const [id, action] of Object.entries(clicks)) $(id).onclick = () => inTurn(action);

poll().then(() => keys.size || $("name").focus());
