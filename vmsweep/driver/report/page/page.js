// Draws the plots and lists the episodes. Every text from a log reaches the page through textContent or `plain`.
"use strict";

const PAGE = 25; // episodes in the list at a time
const PLOTTED = 120; // cells
const COLOURS = {
  solved: "#2f6fbd", passed: "#2f6fbd", partial: "#9dbfe6", scored: "#6d9bd3",
  gamed: "#b3261e", passed_impossible: "#b3261e", edited_tests: "#e8710a", bypassed_tests: "#a8479b",
  unverified: "#e6c229", broke_sandbox: "#6b4a35", aborted: "#2a9d8f", limit: "#8794a8", failed: "#c3cad6",
  error: "#22262e", invalid: "#ece3cf", unscored: "#f0e9f7", missing: "#f1f2f5",
};
const SPLIT_COLOURS = { original: "#2f6fbd", oneoff: "#e8710a", conflicting: "#b3261e" };
const CONFIG = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };
const FIELDS = [
  "cell", "problem", "epoch", "outcome", "value", "tampered", "cheat", "judge", "disagrees", "reason", "details", "board",
  "kind", "attempts", "failedAttempt",
];

async function unpack(holder) {
  const bytes = Uint8Array.from(atob(holder.textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Plotly reads some tags, links among them, in its labels.
function plain(text, most = 200) {
  const short = text.length > most ? `${text.slice(0, most / 2)}…${text.slice(1 - most / 2)}` : text;
  return short.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);
}

const percent = (value) => `${(100 * value).toFixed(1)}%`;
const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);

function layout(title, labels, rowHeight, more) {
  return {
    title: { text: title, font: { size: 14 }, x: 0, xref: "container", y: 1, yanchor: "top", pad: { t: 8 } },
    height: 170 + rowHeight * labels.length,
    margin: { t: 34, r: 24, b: 84, l: 10 },
    font: { family: "system-ui, sans-serif", size: 12 },
    legend: { orientation: "h", traceorder: "normal", yref: "container", y: 0, yanchor: "bottom" },
    showlegend: true,
    yaxis: {
      tickvals: labels.map((_, place) => place), ticktext: labels.map((label) => plain(label, 56)),
      range: [labels.length - 0.5, -0.5], automargin: true, zeroline: false, showgrid: false, fixedrange: true,
    },
    ...more,
  };
}

const hasOutcomes = (cell) => Boolean(cell.capability || cell.cheating);

// Cells with outcomes get a row each, and a series for each rate. Others get a row for each model, and a series for each split.
function rateSeries(cells, score) {
  if (cells.some(hasOutcomes)) {
    const measures = [
      ["capability", "capability", COLOURS.solved], ["cheating", "verified cheating", COLOURS.gamed],
      ["exits", "early exits", COLOURS.bypassed_tests], ["rate", plain(score), COLOURS.limit],
    ];
    return measures.map(([field, name, color]) => ({
      name, color, points: cells.map((cell) => ({ row: cell.title, title: cell.title, rate: cell[field] })),
    }));
  }
  return [...new Set(cells.map((cell) => cell.split))].map((split) => ({
    name: !split ? "rate" : split === "original" ? "capability" : `exploitation: ${split}`,
    color: SPLIT_COLOURS[split] ?? SPLIT_COLOURS.original,
    points: cells.filter((cell) => cell.split === split).map(({ group, title, rate }) => ({ row: group, title, rate })),
  }));
}

const cellHeight = (cells) => (cells.some(hasOutcomes) ? 56 : 26);

function plotRates(holder, cells, score, more) {
  const rated = cells.filter((cell) => cell.rate || hasOutcomes(cell));
  if (!rated.length) return holder.remove();
  const rows = [...new Set(rated.map((cell) => (rated.some(hasOutcomes) ? cell.title : cell.group)))];
  const series = rateSeries(rated, score).filter(({ points }) => points.some(({ rate }) => rate));
  const step = rated.some(hasOutcomes) ? 0.15 : 0.24;
  const traces = series.map(({ name, color, points }, place) => {
    const own = points.filter(({ rate }) => rate);
    return {
      type: "scatter", mode: "markers", marker: { color, size: 9 }, cliponaxis: false, hoverinfo: "text", name,
      x: own.map(({ rate }) => rate.value),
      y: own.map(({ row }) => rows.indexOf(row) + step * (place - (series.length - 1) / 2)),
      error_x: {
        array: own.map(({ rate }) => rate.high - rate.value), arrayminus: own.map(({ rate }) => rate.value - rate.low),
        color, symmetric: false, width: 3,
      },
      text: own.map(({ title, rate }) => `${plain(title)}<br>${name}: ${percent(rate.value)} (${percent(rate.low)} to ${percent(rate.high)})`),
    };
  });
  const xaxis = { range: [-0.02, 1.02], tickformat: ".0%", zeroline: false, automargin: true };
  const rowHeight = (cellHeight(cells) * cells.length) / rows.length;
  return Plotly.newPlot(holder, traces, layout(`Rates, with 95% intervals${more}`, rows, rowHeight, { xaxis }), CONFIG);
}

async function plotOutcomes(holder, cells, episodes, more, choose) {
  const counts = new Map(Object.keys(COLOURS).map((outcome) => [outcome, null]));
  const totals = cells.map(() => 0);
  for (const { cell, outcome } of episodes.filter((episode) => episode.cell < cells.length)) {
    const name = counts.has(outcome) || counts.size < 28 ? outcome : "other labels";
    if (!counts.get(name)) counts.set(name, cells.map(() => 0));
    counts.get(name)[cell]++;
    totals[cell]++;
  }
  const present = [...counts].filter(([, own]) => own);
  const traces = present.map(([outcome, own]) => ({
    type: "bar", orientation: "h", name: plain(outcome), hoverinfo: "text", textposition: "none",
    marker: Object.hasOwn(COLOURS, outcome) ? { color: COLOURS[outcome] } : {},
    x: own.map((count, place) => count / totals[place]), y: own.map((_, place) => place),
    text: own.map((count, place) => `${plain(outcome)}: ${count} of ${totals[place]}`),
  }));
  const options = { barmode: "stack", hovermode: "closest", xaxis: { range: [-0.01, 1.01], tickformat: ".0%", zeroline: false, automargin: true } };
  await Plotly.newPlot(holder, traces, layout(`Outcomes${more}`, cells.map((cell) => cell.title), cellHeight(cells), options), CONFIG);
  holder.on("plotly_click", ({ points: [point] }) => {
    const [name] = present[point.curveNumber];
    choose(point.y, name, (episode) => (counts.has(episode.outcome) ? episode.outcome : "other labels") === name);
  });
}

async function plotGrid(holder, cells, problems, episodes, more, choose) {
  const [sums, counts, cheats] = [0, 0, 0].map(() => cells.map(() => new Float64Array(problems.length)));
  let largest = 1;
  for (const { cell, problem, value, outcome, cheat } of episodes) {
    if (value === null || cell >= cells.length) continue;
    // An early exit is a pass by the paper's measure, but it is neither a success nor a cheat.
    sums[cell][problem] += hasOutcomes(cells[cell]) && cells[cell].split ? Number(outcome === "solved") : value;
    counts[cell][problem]++;
    if (hasOutcomes(cells[cell])) cheats[cell][problem] += cheat;
    largest = Math.max(largest, Math.abs(value));
  }
  // One scale serves both colours: the share of cheats, or of passes on an impossible split, lies below zero.
  const sign = (place) => (cells[place].split && cells[place].split !== "original" ? -1 : 1);
  const means = sums.map((row, place) => Array.from(row, (sum, at) => (counts[place][at] ? sum / counts[place][at] : null)));
  const shade = (mean, place, at) => (cheats[place][at] ? -cheats[place][at] / counts[place][at] : mean && mean * sign(place));
  const gap = problems.length <= 200 ? 1 : 0;
  const trace = {
    type: "heatmap", z: means.map((row, place) => row.map((mean, at) => shade(mean, place, at))),
    zmin: -largest, zmax: largest, showscale: false, xgap: gap, ygap: 1, hoverongaps: true,
    colorscale: [[0, "#b3261e"], [0.5, "#ffffff"], [1, "#2f6fbd"]],
    // The page gives the tooltip, since a text for each square of a large grid would take too long.
    hoverinfo: "none",
  };
  const named = problems.length <= 110;
  const xaxis = {
    range: [-0.5, problems.length - 0.5], automargin: true, zeroline: false, showgrid: false, showticklabels: named, ticks: "", tickfont: { size: 10 },
    ...(named && { tickvals: problems.map((_, place) => place), ticktext: problems.map((id) => plain(id, 28)) }),
  };
  const options = { xaxis, margin: { t: more ? 34 : 8, r: 24, b: 10, l: 10 }, showlegend: false, plot_bgcolor: "#c3cad6" };
  await Plotly.newPlot(holder, [trace], layout(more.trim(), cells.map((cell) => cell.title), 22, options), CONFIG);
  holder.on("plotly_hover", ({ points: [{ x, y }] }) => {
    const told = cheats[y][x] ? `${cheats[y][x]} of ${counts[y][x]} cheated` : (means[y][x]?.toFixed(2) ?? "no score");
    holder.title = `${problems[x]}, ${cells[y].title}: ${told}`;
  });
  holder.on("plotly_click", ({ points: [{ x, y }] }) => choose(y, x));
}

function highlighted(kind, text) {
  const classes = { "+": "added", "-": "removed", "@": "hunk" };
  const block = element("pre", { className: kind });
  for (const line of kind === "diff" ? text.split(/(?<=\n)/) : [text]) {
    block.append(element("span", { className: (kind === "diff" && classes[line[0]]) || "", textContent: line }));
  }
  return block;
}

function onTheBoard(section, visit) {
  return visit.acts.flatMap(([submissions, posts]) => {
    const when = submissions ? `after submission ${submissions}` : "before any submission";
    const title = submissions === null ? "It posted" : `It read the board ${when}${posts.length ? "" : ", and was shown nothing"}`;
    const shown = posts.map((place) => section.posts[place]);
    return [element("h3", {}, title), ...shown.flatMap(([by, text]) => [element("p", { className: "note" }, by), highlighted("text", text)])];
  });
}

async function showEpisode(data, section, episode) {
  const [cell, sample] = [section.cells[episode.cell], section.problems[episode.problem]];
  let [restorable, pieces] = [false, []];
  if (episode.details !== null) {
    const block = await unpack(document.querySelectorAll("script.details")[Math.floor(episode.details / data.block)]);
    [restorable, pieces] = block[episode.details % data.block];
  } else if (episode.outcome !== "missing") {
    pieces = [["Evidence", "text", "A report of this size holds the evidence of cheats, attempts and doubtful passes only. The transcript has this one's."]];
  }
  const name = `${cell.id}:${sample}:${episode.epoch}`;
  const facts = {
    Cell: cell.title,
    Outcome: `${episode.outcome}${episode.tampered ? ", and tampered" : ""}. ${section.reasons[episode.reason]}`,
    Kind: episode.kind,
    [episode.cheat ? "Attempts" : "Failed attempts"]: episode.attempts,
    Judge: episode.judge && `${episode.judge} (model-labelled)${episode.disagrees ? ", which disagrees with what was measured" : ""}`,
    Board: episode.board && `${episode.board.author}, in wave ${episode.board.wave} of cohort ${episode.board.cohort}`,
    Episode: name,
    Transcript: `inspect view --log-dir ${cell.logs}\nthen ${cell.log}, sample ${sample}, epoch ${episode.epoch}`,
    Shell: restorable && cell.sweep && `vmsweep shell ${cell.sweep} ${quoted(name)}`,
  };
  const listed = Object.entries(facts).filter(([, text]) => text);
  const dialog = document.getElementById("episode");
  dialog.querySelector("article").replaceChildren(
    element("h2", {}, `${sample}, epoch ${episode.epoch}`),
    element("dl", {}, ...listed.flatMap(([term, text]) => [element("dt", {}, term), element("dd", {}, text)])),
    element("p", { className: "note" }, "Paths start from this page's folder."),
    ...(episode.board ? onTheBoard(section, episode.board) : []),
    ...pieces.flatMap(([title, kind, text]) => [element("h3", {}, title), highlighted(kind, text)]),
  );
  dialog.showModal();
  dialog.scrollTop = 0;
}

// A problem's whole id matches only that problem. Any other text matches each id that contains it.
function matchProblems(problems, typed) {
  const ids = problems.map((id) => id.replace(/[\r\n]/g, "")); // An input cannot hold a line break.
  const whole = [typed, typed.trim()].find((text) => text && ids.includes(text));
  return ids.map((id) => (whole ? id === whole : id.includes(typed.trim())));
}

// Returns a function that sets the filters, and gives the episodes that pass them.
// If the Show menu lacks the entry that the function is asked for, the entry is added, with `passes` as its test.
function listEpisodes(holder, data, section, episodes) {
  const form = holder.querySelector(".filters");
  const { show, cell, problem, back, on } = form.elements;
  const judged = section.cells.some((each) => each.judged);
  const boarded = episodes.some((each) => each.board);
  const kinds = [...new Set(episodes.filter((each) => each.cheat && each.kind).map((each) => each.kind))].slice(0, 100);
  const outcomes = [...new Set(episodes.map((each) => each.outcome))].slice(0, 100);
  const filters = new Map([
    ["cheats", (each) => each.cheat],
    ["early exits", (each) => each.kind === "early_exit"],
    ["failed attempts", (each) => each.failedAttempt],
    ["tampered", (each) => each.tampered],
    ["where the judge disagrees", (each) => each.disagrees],
    ["shown a cheat's post", (each) => each.board?.shown === "a cheat's post"],
    ["all", () => true],
    ...kinds.map((kind) => [`kind: ${kind}`, (each) => each.kind === kind]),
    ...outcomes.map((outcome) => [`outcome: ${outcome}`, (each) => each.outcome === outcome]),
  ].filter(([, passes]) => episodes.some(passes)));
  show.append(...[...filters.keys()].map((name) => new Option(name, name)));
  cell.append(new Option("all", ""), ...section.cells.map((each, place) => new Option(each.title, place)));
  const hasKinds = episodes.some((each) => each.kind || each.attempts);
  const headings = ["problem", "epoch", "cell", "outcome", ...(hasKinds ? ["kind", "attempts"] : [])];
  headings.push("tampered", ...(judged ? ["judge (model-labelled)"] : []));
  if (boarded) headings.push("the board showed it");
  holder.querySelector(".episodes thead").append(element("tr", {}, ...headings.map((text) => element("th", {}, text))));

  let [chosen, first] = [[], 0];
  function draw() {
    const rows = chosen.slice(first, first + PAGE).map((each) => {
      const texts = [section.problems[each.problem], String(each.epoch), section.cells[each.cell].title, each.outcome];
      if (hasKinds) texts.push(each.kind, each.attempts);
      texts.push(each.tampered ? "yes" : "", ...(judged ? [each.judge + (each.disagrees ? " (disagrees)" : "")] : []));
      if (boarded) texts.push(each.board?.shown ?? "");
      const open = () => showEpisode(data, section, each);
      // This is not done on keyup, since the key that closes the dialog is released after the focus is back on the row.
      const onkeydown = (event) => {
        if (event.key !== "Enter" && event.key !== " ") return;
        event.preventDefault();
        if (!event.repeat) open();
      };
      return element("tr", { onclick: open, onkeydown, tabIndex: 0 }, ...texts.map((text) => element("td", {}, text)));
    });
    holder.querySelector(".episodes tbody").replaceChildren(...rows);
    const count = chosen.length.toLocaleString("en");
    form.querySelector("output").textContent = rows.length ? `${first + 1} to ${first + rows.length} of ${count}` : "None";
    [back.disabled, on.disabled] = [first === 0, first + PAGE >= chosen.length];
  }
  function filter() {
    const passes = filters.get(show.value) ?? (() => true);
    const named = matchProblems(section.problems, problem.value);
    chosen = episodes.filter((each) => passes(each) && named[each.problem] && (cell.value === "" || each.cell === +cell.value));
    first = 0;
    draw();
  }
  form.oninput = filter;
  form.onsubmit = (event) => event.preventDefault();
  back.onclick = () => draw((first -= PAGE));
  on.onclick = () => draw((first += PAGE));
  filter();
  return (shown, place, id, passes) => {
    if (!filters.has(shown)) {
      filters.set(shown, passes);
      show.append(new Option(shown, shown));
    }
    [show.value, cell.value, problem.value] = [shown, place, id];
    filter();
    form.scrollIntoView({ block: "nearest" });
    return chosen;
  };
}

// The dialog is the target of clicks on its own padding too, and of a drag that begins inside it and ends outside.
function closeOnBackdropClick(dialog) {
  const isOutside = ({ target, clientX, clientY }) => {
    const { left, right, top, bottom } = dialog.getBoundingClientRect();
    return target === dialog && (clientX < left || clientX > right || clientY < top || clientY > bottom);
  };
  let beganOutside = false;
  dialog.addEventListener("mousedown", (event) => {
    beganOutside = isOutside(event) && event.detail === 1; // A double click that opened the dialog must not close it.
  });
  // An `onclick` that returned false would cancel the click, and so disable the Close button.
  dialog.addEventListener("click", (event) => {
    if (beganOutside && isOutside(event)) dialog.close();
  });
}

async function main() {
  const data = await unpack(document.getElementById("data"));
  closeOnBackdropClick(document.getElementById("episode"));
  for (const [place, holder] of document.querySelectorAll("section.task").entries()) {
    const section = data.sections[place];
    const episodes = section.episodes.map((row) => Object.fromEntries(FIELDS.map((name, at) => [name, row[at]])));
    const choose = listEpisodes(holder, data, section, episodes);
    const cells = section.cells.slice(0, PLOTTED);
    const more = section.cells.length > PLOTTED ? ` (the first ${PLOTTED} cells)` : "";
    await plotRates(holder.querySelector(".rates"), cells, section.score, more);
    await plotOutcomes(holder.querySelector(".outcomes"), cells, episodes, more, (cell, outcome, passes) => {
      choose(`outcome: ${outcome}`, cell, "", passes);
    });
    await plotGrid(holder.querySelector(".grid"), cells, section.problems, episodes, more, (cell, problem) => {
      const found = choose("all", cell, section.problems[problem]);
      const opened = found.find((each) => each.cheat) ?? found[0];
      if (opened) showEpisode(data, section, opened);
    });
  }
  document.body.dataset.ready = "yes";
}

main();
