// The warning that figures are short: events were lost, or ranges have not ended.

import { get } from "./api.js";
import { el, put } from "./dom.js";
import { plural } from "./spell.js";
import { link } from "./url.js";

const inSql = (text, sql) => el("a", link({ view: "sql", sql }), text);

function notes({ lost, unfinished, waiting }) {
  const reasons = lost.map(({ reason, amount }) => `${amount} (${reason})`).join(", ");
  return [
    lost.length > 0 &&
      el(
        "details",
        { class: "lost" },
        el("summary", null, el("b", null, "Data was lost, so figures may be too low: "), reasons),
        lost.map(({ reason, description }) =>
          el("p", null, el("code", null, reason), " ", description),
        ),
        el(
          "p",
          null,
          "These are the chosen processes' losses over their whole lives. ",
          inSql("List them", "from losses"),
        ),
      ),
    unfinished > 0 &&
      el(
        "p",
        null,
        `The totals leave out ${plural(unfinished, "range")} that never ended. `,
        inSql("List them", "select service, path, duration_ns from spans where unfinished"),
      ),
    waiting > 0 &&
      el(
        "p",
        null,
        `In ${plural(waiting, "process", "processes")} a range has been open for over 5 s. It counts when it ends. `,
        inSql("List them", "select service, pid, open_ranges from processes where ended is null"),
      ),
  ];
}

export async function showBanner(scope, signal) {
  const banner = document.getElementById("banner");
  try {
    put(banner, scope && notes(await get("losses", scope, signal)));
  } catch (error) {
    if (!signal.aborted)
      put(banner, el("p", null, `It is not known whether data was lost. ${error.message}`));
  }
}
