// Updates a table's rows in place, so that a selected or focused id stays as it is while rows move.

import { setText } from "./format.js";

function isHeld(row) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(row, true);
  return isSelected || row.contains(document.activeElement);
}

function showIds(cell, ids) {
  if (cell.textContent === ids.join("")) return;
  const elements = ids.map((id) => {
    const element = Object.assign(document.createElement("code"), { textContent: id, tabIndex: 0 });
    // Ctrl+C then copies it. The clipboard API would not work over plain HTTP.
    element.onfocus = () => getSelection().selectAllChildren(element);
    return element;
  });
  cell.replaceChildren(...elements);
}

function fill(row, { style = "", cells }) {
  row.className = style;
  cells.forEach(({ label, text, ids, figure }, column) => {
    const cell = row.cells[column] ?? row.insertCell();
    cell.className = figure === undefined ? "text" : "figure";
    if (label) cell.dataset.label = label;
    if (ids) showIds(cell, ids.filter(Boolean));
    else setText(cell, text ?? figure);
  });
}

// Each of `items` has a `key`, `cells` and perhaps a `style`. A cell has `text`, `ids` or a `figure`.
export function showRows(table, items) {
  const body = table.tBodies[0];
  const unused = new Map([...body.rows].map((row) => [row.dataset.key, row]));
  const held = new Set([...body.rows].filter(isHeld));
  const seen = new Map(); // Connections that await their hello have the same key.
  const rows = items.map((item) => {
    seen.set(item.key, (seen.get(item.key) ?? 0) + 1);
    const key = `${item.key} ${seen.get(item.key)}`;
    const row = unused.get(key) ?? document.createElement("tr");
    unused.delete(key);
    row.dataset.key = key;
    fill(row, item);
    return row;
  });
  for (const row of unused.values()) {
    if (held.has(row)) {
      row.className = "gone";
      for (const cell of row.querySelectorAll(".figure")) setText(cell, "–");
      rows.push(row);
    } else {
      row.remove();
    }
  }
  // Moving a row would end its selection, so the others move around it.
  let next = null;
  for (const row of rows.reverse()) {
    const isInPlace = row.isConnected && row.nextSibling === next;
    if (!held.has(row) && !isInPlace) body.insertBefore(row, next);
    next = row;
  }
}
