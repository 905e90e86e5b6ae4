// Keeps a page current without getting in the operator's way. It fetches the page again, and
// changes only the nodes that differ, so that focus, typed text, selection and scrolling survive.
//
// In the templates, `data-key` says which old element a new one stands for, and `data-keep-order`
// keeps an element's children in the order in which they first appeared.

const REFRESH_MS = 2000;
const TIMEOUT_MS = 60000;
// For this long after the pointer has moved over a row, that row must stay where it is.
const POINTING_MS = 10000;
// A page that is slow to make, such as a wide search, rests this many times as long as it took.
const REST = 5;
const LONGEST_REST_MS = 20000;
const SCROLL = "antflow-scroll";

const figures = document.querySelector("[data-figures]");
const [readAt, problem, hint, live] = ["read-at", "problem", "hint", "live"].map((name) =>
  document.getElementById(`antflow-${name}`),
);
// What the latest refresh left out of date on purpose.
const hints = new Set();
let pointer = { row: null, at: 0 };

for (const type of ["pointermove", "pointerdown"]) {
  addEventListener(type, ({ target }) => (pointer = { row: target.closest?.("tr"), at: Date.now() }));
}

// A control is a form, after which the browser comes back to a fresh copy of this page.
const here = location.pathname + location.search;
addEventListener("submit", ({ target }) => {
  if (target.method === "post") sessionStorage.setItem(SCROLL, JSON.stringify({ page: here, top: scrollY }));
});
const left = JSON.parse(sessionStorage.getItem(SCROLL));
sessionStorage.removeItem(SCROLL);
if (left?.page === here) scrollTo({ top: left.top, behavior: "instant" });

const isElement = (node) => node.nodeType === Node.ELEMENT_NODE;
const isRow = (node) => ["TR", "TBODY"].includes(node.nodeName);
const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? node.id ?? ""}`;
const precedes = (one, other) => one.compareDocumentPosition(other) & Node.DOCUMENT_POSITION_FOLLOWING;
const isSelected = (node) => !getSelection().isCollapsed && getSelection().containsNode(node, true);

// Whether to hold back a row that would come or go at `place`, because that would move another
// row's button under the pointer.
function wouldMovePointedRow(place) {
  const { row, at } = pointer;
  const wouldMove = row?.isConnected && Date.now() - at < POINTING_MS && (place === row || precedes(place, row));
  if (wouldMove) hints.add("Rows stay in place while you point at them.");
  return wouldMove;
}

function update(node, fresh) {
  if (isElement(node)) {
    for (const name of node.getAttributeNames()) {
      // Only the operator opens or folds a <details>.
      if (!fresh.hasAttribute(name) && name !== "open") node.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    }
    updateChildren(node, fresh);
  } else if (node.data !== fresh.data) {
    if (isSelected(node)) hints.add("Selected text is not updated.");
    else node.data = fresh.data;
  }
}

function updateChildren(parent, fresh) {
  const unmatched = new Map();
  for (const child of parent.childNodes) {
    unmatched.set(identity(child), [...(unmatched.get(identity(child)) ?? []), child]);
  }
  const children = [...fresh.childNodes].map((freshChild) => {
    const child = unmatched.get(identity(freshChild))?.shift();
    if (child) update(child, freshChild);
    return child ?? freshChild;
  });
  [...unmatched.values()].flat().forEach(remove);
  if (parent.hasAttribute("data-keep-order")) appendNew(parent, children);
  else arrange(parent, children);
}

function remove(node) {
  const isInUse = isRow(node) && (node.contains(document.activeElement) || isSelected(node) || wouldMovePointedRow(node));
  if (!isInUse) return node.remove();
  hints.add("A row that is struck out has left this list.");
  node.classList.add("is-gone");
  for (const button of node.querySelectorAll("button")) button.disabled = true;
}

function appendNew(parent, children) {
  for (const child of children.filter((child) => isElement(child) && child.parentNode !== parent)) {
    if (!wouldMovePointedRow(parent.lastChild ?? parent)) parent.append(child);
  }
}

// Moves as few elements as it can, since an element loses its focus when it is moved.
function arrange(parent, children) {
  let previous = null;
  for (const child of children) {
    const next = previous ? previous.nextSibling : parent.firstChild;
    const isPresent = child.parentNode === parent;
    const isInOrder = isElement(child) ? isPresent && (!previous || precedes(previous, child)) : child === next;
    if (!isInOrder) {
      if (isRow(child) && wouldMovePointedRow(previous ?? parent)) continue;
      parent.insertBefore(child, next);
    }
    previous = child;
  }
}

function showProblem(message) {
  figures.classList.toggle("is-old", Boolean(message));
  const age = figures.firstElementChild ? " The figures below are old." : "";
  const text = message ? message + age : "";
  if (problem.textContent === text) return;
  const alert = Object.assign(document.createElement("div"), { className: "alert alert-danger", textContent: text });
  problem.replaceChildren(...(text ? [alert] : []));
}

async function refresh() {
  let response, page;
  try {
    response = await fetch(location.origin + here, {
      headers: { "X-Refresh": "1" },
      redirect: "manual",
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return showProblem("Flower does not answer.");
  }
  if (!page.getElementById(problem.id)) {
    return showProblem(response.status >= 500 ? `Flower answered with error ${response.status}.` : "Reload the page to sign in again.");
  }
  const message = page.getElementById(problem.id).textContent;
  showProblem(message);
  if (message) return;
  hints.clear();
  updateChildren(figures, page.querySelector("[data-figures]"));
  updateChildren(readAt, page.getElementById(readAt.id));
  hint.textContent = [...hints].join(" ");
}

const [{ requestStart, responseStart }] = performance.getEntriesByType("navigation");
let took = responseStart - requestStart;
for (;;) {
  const rest = Math.min(Math.max(REFRESH_MS, REST * took), LONGEST_REST_MS);
  await new Promise((resolve) => setTimeout(resolve, rest));
  const began = performance.now();
  if (live.checked && !document.hidden) await refresh();
  // A store that is away costs nothing to ask again.
  took = problem.textContent ? 0 : performance.now() - began;
}
