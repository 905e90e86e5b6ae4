// Reads the page again every second, and brings its #live part up to date.

// Changes only the nodes that differ, so that selected text and focus survive elsewhere.
function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (!shown.cloneNode().isEqualNode(fresh.cloneNode())) return shown.replaceWith(fresh);
  if (shown.matches?.("[data-keyed]")) return updateRows(shown, fresh);
  const shownChildren = [...shown.childNodes];
  const freshChildren = [...fresh.childNodes];
  freshChildren.forEach((child, index) =>
    index < shownChildren.length ? update(shownChildren[index], child) : shown.append(child));
  shownChildren.slice(freshChildren.length).forEach(child => child.remove());
}

// A row always stands for the same thing. While the pointer is over the rows, none moves or leaves,
// so a click reaches the row that it was aimed at.
function updateRows(shown, fresh) {
  const rows = [...fresh.rows].map(row => {
    const known = shown.rows.namedItem(row.id);
    if (known) update(known, row);
    return known ?? shown.appendChild(row);
  });
  if (shown.matches(":hover")) return;
  [...shown.rows].filter(row => !rows.includes(row)).forEach(row => row.remove());
  rows.forEach((row, index) => row === shown.rows[index] || shown.rows[index].before(row));
}

async function refresh() {
  const stale = document.getElementById("stale");
  try {
    if (!document.hidden) {
      const reply = await fetch(location.pathname, {signal: AbortSignal.timeout(20_000)});
      const page = new DOMParser().parseFromString(await reply.text(), "text/html");
      const fresh = page.getElementById("live");
      if (fresh) update(document.getElementById("live"), fresh);
      stale.hidden = Boolean(fresh);
    }
  } catch {
    stale.hidden = false;
  }
  setTimeout(refresh, 1000);
}

setTimeout(refresh, 1000);
