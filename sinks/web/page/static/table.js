// A table that sorts by any column, and draws more rows as it is scrolled.

import { el, put } from "./dom.js";

const ROWS_AT_ONCE = 150;

function comparing(value, descending) {
  return (a, b) => {
    const [x, y] = [value(a), value(b)];
    if (x == null || y == null) return (x == null) - (y == null); // what is unknown goes last
    return (x < y ? -1 : x > y ? 1 : 0) * (descending ? -1 : 1);
  };
}

/** A column has a `key` and a `heading`, and may have `value(row)`, `cell(value, row)`, a `title`
 * and `isText`. `sort` is a key, with "-" before it for the greatest first. */
export function table({ label, columns, sort, onsort, onchoose, isChosen, empty }) {
  const [head, body] = [el("tr"), el("tbody")];
  const note = el("p", { class: "none" }, empty);
  const element = el(
    "div",
    { class: "scroller" },
    el("table", { "aria-label": label }, el("thead", null, head), body),
    note,
  );
  const valueOf = (column) => column.value ?? ((row) => row[column.key]);
  const classOf = (column) => (column.isText ? `text ${column.class ?? ""}` : column.class);
  let rows = [];

  const rowOf = (row) => {
    const cells = columns.map((column) => {
      const value = valueOf(column)(row);
      return el("td", { class: classOf(column) }, column.cell ? column.cell(value, row) : value);
    });
    return el("tr", onchoose && { tabindex: -1, onclick: () => onchoose(row) }, cells);
  };
  const markChosen = () => {
    if (!onchoose) return;
    const chosen = rows.findIndex(isChosen);
    const reachable = chosen >= 0 && chosen < body.children.length ? chosen : 0;
    for (const [at, line] of [...body.children].entries()) {
      line.ariaCurrent = at === chosen ? "true" : null;
      line.tabIndex = at === reachable ? 0 : -1;
    }
  };
  const drawMore = () => {
    body.append(
      ...rows.slice(body.children.length, body.children.length + ROWS_AT_ONCE).map(rowOf),
    );
    markChosen();
  };
  const revealChosen = () => {
    const chosen = rows.findIndex(isChosen);
    while (body.children.length <= chosen) drawMore();
    const line = body.children[chosen];
    const isOnFirstPage = !line || line.offsetTop + line.offsetHeight <= element.clientHeight;
    element.scrollTop = isOnFirstPage ? 0 : line.offsetTop - element.clientHeight / 2;
  };
  const setRows = (given) => {
    const descending = sort?.startsWith("-");
    const sorted = columns.find((column) => column.key === sort?.slice(descending ? 1 : 0));
    rows = sorted ? given.toSorted(comparing(valueOf(sorted), descending)) : given;
    for (const [at, heading] of [...head.children].entries()) {
      heading.ariaSort = columns[at] === sorted ? (descending ? "descending" : "ascending") : null;
    }
    note.hidden = rows.length > 0;
    body.replaceChildren();
    drawMore();
  };

  put(
    head,
    columns.map((column) => {
      const [first, second] = column.isText
        ? [column.key, `-${column.key}`]
        : [`-${column.key}`, column.key];
      const onclick = () => {
        sort = sort === first ? second : first;
        onsort?.(sort);
        setRows(rows);
        element.scrollTop = 0;
      };
      return el(
        "th",
        { scope: "col", class: classOf(column) },
        el("button", { title: column.title, onclick }, column.heading),
      );
    }),
  );
  element.onscroll = () => {
    const isNearEnd = element.scrollHeight - element.scrollTop < 3 * element.clientHeight;
    if (isNearEnd && body.children.length < rows.length) drawMore();
  };
  body.onkeydown = (event) => {
    const line = event.target;
    if (line.parentNode !== body) return;
    if (event.key === "Enter" || event.key === " ") line.click();
    else if (event.key === "ArrowDown") line.nextSibling?.focus();
    else if (event.key === "ArrowUp") line.previousSibling?.focus();
    else return;
    event.preventDefault();
  };
  return { element, setRows, markChosen, revealChosen, rows: () => rows };
}

/** A figure over a bar of its share of the column's greatest. */
export function withBar(text, share, tone = 0) {
  const bar = el("i", {
    class: `tone${tone}`,
    style: { width: `${Math.min(1, share || 0) * 100}%` },
  });
  return el("span", { class: "barred" }, bar, el("span", null, text));
}
