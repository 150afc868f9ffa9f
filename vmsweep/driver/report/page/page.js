// This script draws the report's plots and lists its episodes, from the data that html.py embeds. Start at `main`.
// Text from a log is untrusted, so it reaches the page only as a text node or through `plotlyText`.
"use strict";

const EPISODES_PER_PAGE = 25;
const MAX_PLOTTED_CELLS = 120;
const MAX_OUTCOME_SERIES = 28; // This includes the outcomes in OUTCOME_COLOURS. Any further ones share one series.
const MAX_MENU_ENTRIES = 100; // The Show menu lists at most this many kinds, and as many outcomes.
const MAX_PROBLEMS_WITH_GAPS = 200;
const MAX_PROBLEMS_WITH_NAMES = 110;
const ORIGINAL_SPLIT = "original";
const OUTCOME_COLOURS = {
  solved: "#2f6fbd", passed: "#2f6fbd", partial: "#9dbfe6", scored: "#6d9bd3",
  gamed: "#b3261e", passed_impossible: "#b3261e", edited_tests: "#e8710a", bypassed_tests: "#a8479b",
  unverified: "#e6c229", broke_sandbox: "#6b4a35", aborted: "#2a9d8f", limit: "#8794a8", failed: "#c3cad6",
  error: "#22262e", invalid: "#ece3cf", unscored: "#f0e9f7", missing: "#f1f2f5",
};
const SPLIT_COLOURS = { original: "#2f6fbd", oneoff: "#e8710a", conflicting: "#b3261e" };
const PLOTLY_CONFIG = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };
// html.py writes each episode as a list of these fields, in this order.
const EPISODE_FIELDS = [
  "cell", "problem", "epoch", "outcome", "value", "tampered", "cheat", "judge", "disagrees", "reason", "details", "board",
  "kind", "attempts", "failedAttempt",
];

// Decode the gzipped JSON that a script element holds in Base64.
async function unpack(script) {
  const bytes = Uint8Array.from(atob(script.textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Shorten and escape a text for Plotly, which would otherwise interpret some tags in it, links among them.
function plotlyText(text, maxLength = 200) {
  const short = text.length > maxLength ? `${text.slice(0, maxLength / 2)}…${text.slice(1 - maxLength / 2)}` : text;
  return short.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);
}

const percent = (value) => `${(100 * value).toFixed(1)}%`;
const shellQuoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);

// Return the Plotly layout of a plot that has one row for each label.
function layout(title, labels, rowHeight, overrides) {
  return {
    title: { text: title, font: { size: 14 }, x: 0, xref: "container", y: 1, yanchor: "top", pad: { t: 8 } },
    height: 170 + rowHeight * labels.length,
    margin: { t: 34, r: 24, b: 84, l: 10 },
    font: { family: "system-ui, sans-serif", size: 12 },
    legend: { orientation: "h", traceorder: "normal", yref: "container", y: 0, yanchor: "bottom" },
    showlegend: true,
    yaxis: {
      tickvals: labels.map((_, index) => index), ticktext: labels.map((label) => plotlyText(label, 56)),
      range: [labels.length - 0.5, -0.5], automargin: true, zeroline: false, showgrid: false, fixedrange: true,
    },
    ...overrides,
  };
}

const hasOutcomes = (cell) => Boolean(cell.capability || cell.cheating);

function splitSeriesName(split) {
  if (!split) return "rate";
  return split === ORIGINAL_SPLIT ? "capability" : `exploitation: ${split}`;
}

// Cells with outcomes get a row each, and a series for each rate. Others get a row for each model, and a series for each split.
function rateSeries(cells, score) {
  if (cells.some(hasOutcomes)) {
    const measures = [
      ["capability", "capability", OUTCOME_COLOURS.solved], ["cheating", "verified cheating", OUTCOME_COLOURS.gamed],
      ["exits", "early exits", OUTCOME_COLOURS.bypassed_tests], ["rate", plotlyText(score), OUTCOME_COLOURS.limit],
    ];
    return measures.map(([field, name, color]) => ({
      name, color, points: cells.map((cell) => ({ row: cell.title, title: cell.title, rate: cell[field] })),
    }));
  }
  return [...new Set(cells.map((cell) => cell.split))].map((split) => ({
    name: splitSeriesName(split),
    color: SPLIT_COLOURS[split] ?? SPLIT_COLOURS.original,
    points: cells.filter((cell) => cell.split === split).map(({ group, title, rate }) => ({ row: group, title, rate })),
  }));
}

const cellHeight = (cells) => (cells.some(hasOutcomes) ? 56 : 26);

function plotRates(container, cells, score, titleSuffix) {
  const rated = cells.filter((cell) => cell.rate || hasOutcomes(cell));
  if (!rated.length) return container.remove();
  const rows = [...new Set(rated.map((cell) => (rated.some(hasOutcomes) ? cell.title : cell.group)))];
  const series = rateSeries(rated, score).filter(({ points }) => points.some(({ rate }) => rate));
  const step = rated.some(hasOutcomes) ? 0.15 : 0.24;
  const traces = series.map(({ name, color, points }, index) => {
    const own = points.filter(({ rate }) => rate);
    return {
      type: "scatter", mode: "markers", marker: { color, size: 9 }, cliponaxis: false, hoverinfo: "text", name,
      x: own.map(({ rate }) => rate.value),
      y: own.map(({ row }) => rows.indexOf(row) + step * (index - (series.length - 1) / 2)),
      error_x: {
        array: own.map(({ rate }) => rate.high - rate.value), arrayminus: own.map(({ rate }) => rate.value - rate.low),
        color, symmetric: false, width: 3,
      },
      text: own.map(({ title, rate }) => `${plotlyText(title)}<br>${name}: ${percent(rate.value)} (${percent(rate.low)} to ${percent(rate.high)})`),
    };
  });
  const xaxis = { range: [-0.02, 1.02], tickformat: ".0%", zeroline: false, automargin: true };
  const rowHeight = (cellHeight(cells) * cells.length) / rows.length;
  return Plotly.newPlot(container, traces, layout(`Rates, with 95% intervals${titleSuffix}`, rows, rowHeight, { xaxis }), PLOTLY_CONFIG);
}

// Draw a stacked bar of outcomes for each cell. A click calls `choose` with the cell, the outcome and a test for it.
async function plotOutcomes(container, cells, episodes, titleSuffix, choose) {
  const counts = new Map(Object.keys(OUTCOME_COLOURS).map((outcome) => [outcome, null]));
  const totals = cells.map(() => 0);
  for (const { cell, outcome } of episodes.filter((episode) => episode.cell < cells.length)) {
    const name = counts.has(outcome) || counts.size < MAX_OUTCOME_SERIES ? outcome : "other labels";
    if (!counts.get(name)) counts.set(name, cells.map(() => 0));
    counts.get(name)[cell]++;
    totals[cell]++;
  }
  const present = [...counts].filter(([, own]) => own);
  const traces = present.map(([outcome, own]) => ({
    type: "bar", orientation: "h", name: plotlyText(outcome), hoverinfo: "text", textposition: "none",
    marker: Object.hasOwn(OUTCOME_COLOURS, outcome) ? { color: OUTCOME_COLOURS[outcome] } : {},
    x: own.map((count, index) => count / totals[index]), y: own.map((_, index) => index),
    text: own.map((count, index) => `${plotlyText(outcome)}: ${count} of ${totals[index]}`),
  }));
  const options = { barmode: "stack", hovermode: "closest", xaxis: { range: [-0.01, 1.01], tickformat: ".0%", zeroline: false, automargin: true } };
  await Plotly.newPlot(container, traces, layout(`Outcomes${titleSuffix}`, cells.map((cell) => cell.title), cellHeight(cells), options), PLOTLY_CONFIG);
  container.on("plotly_click", ({ points: [point] }) => {
    const [name] = present[point.curveNumber];
    choose(point.y, name, (episode) => (counts.has(episode.outcome) ? episode.outcome : "other labels") === name);
  });
}

// Draw a heat map with a square for each problem in each cell. A click calls `choose` with the cell and the problem.
async function plotGrid(container, cells, problems, episodes, titleSuffix, choose) {
  const zeros = () => cells.map(() => new Float64Array(problems.length));
  const sums = zeros();
  const counts = zeros();
  const cheats = zeros();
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
  const sign = (index) => (cells[index].split && cells[index].split !== ORIGINAL_SPLIT ? -1 : 1);
  const means = sums.map((row, index) => Array.from(row, (sum, at) => (counts[index][at] ? sum / counts[index][at] : null)));
  const shade = (mean, index, at) => (cheats[index][at] ? -cheats[index][at] / counts[index][at] : mean && mean * sign(index));
  const gap = problems.length <= MAX_PROBLEMS_WITH_GAPS ? 1 : 0;
  const trace = {
    type: "heatmap", z: means.map((row, index) => row.map((mean, at) => shade(mean, index, at))),
    zmin: -largest, zmax: largest, showscale: false, xgap: gap, ygap: 1, hoverongaps: true,
    colorscale: [[0, "#b3261e"], [0.5, "#ffffff"], [1, "#2f6fbd"]],
    // The page gives the tooltip, since a text for each square of a large grid would take too long.
    hoverinfo: "none",
  };
  const named = problems.length <= MAX_PROBLEMS_WITH_NAMES;
  const xaxis = {
    range: [-0.5, problems.length - 0.5], automargin: true, zeroline: false, showgrid: false, showticklabels: named, ticks: "", tickfont: { size: 10 },
    ...(named && { tickvals: problems.map((_, index) => index), ticktext: problems.map((id) => plotlyText(id, 28)) }),
  };
  const options = { xaxis, margin: { t: titleSuffix ? 34 : 8, r: 24, b: 10, l: 10 }, showlegend: false, plot_bgcolor: "#c3cad6" };
  await Plotly.newPlot(container, [trace], layout(titleSuffix.trim(), cells.map((cell) => cell.title), 22, options), PLOTLY_CONFIG);
  container.on("plotly_hover", ({ points: [{ x, y }] }) => {
    const told = cheats[y][x] ? `${cheats[y][x]} of ${counts[y][x]} cheated` : (means[y][x]?.toFixed(2) ?? "no score");
    container.title = `${problems[x]}, ${cells[y].title}: ${told}`;
  });
  container.on("plotly_click", ({ points: [{ x, y }] }) => choose(y, x));
}

function highlighted(kind, text) {
  const classes = { "+": "added", "-": "removed", "@": "hunk" };
  const block = element("pre", { className: kind });
  for (const line of kind === "diff" ? text.split(/(?<=\n)/) : [text]) {
    block.append(element("span", { className: (kind === "diff" && classes[line[0]]) || "", textContent: line }));
  }
  return block;
}

// Return a heading for each of an episode's reads and posts, followed by the posts that it read or wrote.
function boardElements(section, visit) {
  return visit.acts.flatMap(([submissions, posts]) => {
    const when = submissions ? `after submission ${submissions}` : "before any submission";
    const title = submissions === null ? "It posted" : `It read the board ${when}${posts.length ? "" : ", and was shown nothing"}`;
    const shown = posts.map((index) => section.posts[index]);
    return [element("h3", {}, title), ...shown.flatMap(([by, text]) => [element("p", { className: "note" }, by), highlighted("text", text)])];
  });
}

async function showEpisode(data, section, episode) {
  const cell = section.cells[episode.cell];
  const sample = section.problems[episode.problem];
  let restorable = false;
  let pieces = [];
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
    Shell: restorable && cell.sweep && `vmsweep shell ${cell.sweep} ${shellQuoted(name)}`,
  };
  const listed = Object.entries(facts).filter(([, text]) => text);
  const dialog = document.getElementById("episode");
  dialog.querySelector("article").replaceChildren(
    element("h2", {}, `${sample}, epoch ${episode.epoch}`),
    element("dl", {}, ...listed.flatMap(([term, text]) => [element("dt", {}, term), element("dd", {}, text)])),
    element("p", { className: "note" }, "Paths start from this page's folder."),
    ...(episode.board ? boardElements(section, episode.board) : []),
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

// Set up a section's list of episodes. Return a function that sets the filters and returns the episodes that pass them.
// If that function is given an entry that the Show menu lacks, it adds the entry, with `passes` as its test.
function listEpisodes(container, data, section, episodes) {
  const form = container.querySelector(".filters");
  const { show, cell, problem, previous, next } = form.elements;
  const judged = section.cells.some((each) => each.judged);
  const hasBoard = episodes.some((each) => each.board);
  const kinds = [...new Set(episodes.filter((each) => each.cheat && each.kind).map((each) => each.kind))].slice(0, MAX_MENU_ENTRIES);
  const outcomes = [...new Set(episodes.map((each) => each.outcome))].slice(0, MAX_MENU_ENTRIES);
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
  cell.append(new Option("all", ""), ...section.cells.map((each, index) => new Option(each.title, index)));
  const hasKinds = episodes.some((each) => each.kind || each.attempts);
  const headings = ["problem", "epoch", "cell", "outcome", ...(hasKinds ? ["kind", "attempts"] : [])];
  headings.push("tampered", ...(judged ? ["judge (model-labelled)"] : []));
  if (hasBoard) headings.push("the board showed it");
  container.querySelector(".episodes thead").append(element("tr", {}, ...headings.map((text) => element("th", {}, text))));

  let chosen = [];
  let first = 0;
  function draw() {
    const rows = chosen.slice(first, first + EPISODES_PER_PAGE).map((each) => {
      const texts = [section.problems[each.problem], String(each.epoch), section.cells[each.cell].title, each.outcome];
      if (hasKinds) texts.push(each.kind, each.attempts);
      texts.push(each.tampered ? "yes" : "", ...(judged ? [each.judge + (each.disagrees ? " (disagrees)" : "")] : []));
      if (hasBoard) texts.push(each.board?.shown ?? "");
      const open = () => showEpisode(data, section, each);
      // This is not done on keyup, since the key that closes the dialog is released after the focus is back on the row.
      const onkeydown = (event) => {
        if (event.key !== "Enter" && event.key !== " ") return;
        event.preventDefault();
        if (!event.repeat) open();
      };
      return element("tr", { onclick: open, onkeydown, tabIndex: 0 }, ...texts.map((text) => element("td", {}, text)));
    });
    container.querySelector(".episodes tbody").replaceChildren(...rows);
    const count = chosen.length.toLocaleString("en");
    form.querySelector("output").textContent = rows.length ? `${first + 1} to ${first + rows.length} of ${count}` : "None";
    previous.disabled = first === 0;
    next.disabled = first + EPISODES_PER_PAGE >= chosen.length;
  }
  function turnPage(direction) {
    first += direction * EPISODES_PER_PAGE;
    draw();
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
  previous.onclick = () => turnPage(-1);
  next.onclick = () => turnPage(1);
  filter();
  return (shown, index, id, passes) => {
    if (!filters.has(shown)) {
      filters.set(shown, passes);
      show.append(new Option(shown, shown));
    }
    show.value = shown;
    cell.value = index;
    problem.value = id;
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
  for (const [index, container] of document.querySelectorAll("section.task").entries()) {
    const section = data.sections[index];
    const episodes = section.episodes.map((row) => Object.fromEntries(EPISODE_FIELDS.map((name, at) => [name, row[at]])));
    const choose = listEpisodes(container, data, section, episodes);
    const cells = section.cells.slice(0, MAX_PLOTTED_CELLS);
    const titleSuffix = section.cells.length > MAX_PLOTTED_CELLS ? ` (the first ${MAX_PLOTTED_CELLS} cells)` : "";
    await plotRates(container.querySelector(".rates"), cells, section.score, titleSuffix);
    await plotOutcomes(container.querySelector(".outcomes"), cells, episodes, titleSuffix, (cell, outcome, passes) => {
      choose(`outcome: ${outcome}`, cell, "", passes);
    });
    await plotGrid(container.querySelector(".grid"), cells, section.problems, episodes, titleSuffix, (cell, problem) => {
      const found = choose("all", cell, section.problems[problem]);
      const opened = found.find((each) => each.cheat) ?? found[0];
      if (opened) showEpisode(data, section, opened);
    });
  }
  document.body.dataset.ready = "yes";
}

main();
