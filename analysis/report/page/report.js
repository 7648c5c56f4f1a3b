"use strict";
const cells = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const distinct = (values) => [...new Set(values)];
const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a4fb3", "#b8a800"];
const GREY = "#b9bfc7", INK = "#1c2430", RED = "#b3261e";
const MOST_ROWS = 60;
const FILTERS = ["loader", "batch", "workers"];
const LINE = 16, BAR = 16; // pixels

const loaders = distinct(cells.map((cell) => cell.loader));
const colourOf = (loader) => COLOURS[loaders.indexOf(loader)] ?? `hsl(${(loaders.indexOf(loader) * 137) % 360}, 55%, 45%)`;
const colour = (cell) => (cell.fault ? GREY : colourOf(cell.loader));
const figure = (value) => value.toLocaleString("en", value < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
const speed = (cell) => `${figure(cell.rate)}/s`;

// Plotly reads tags and templates in labels, and names are the user's.
const text = (label) => label.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

// Whole, on as many lines as it takes.
function folded(label) {
  const most = Math.floor((byId("throughput").clientWidth - 30) / 7.2);
  return label.match(new RegExp(`.{1,${most}}(?:\\s+|$)|.{1,${most}}`, "gsu")).map((line) => text(line.trimEnd()));
}

function draw(id, traces, layout) {
  if (!byId(id)) return;
  const shared = {
    margin: { l: 10, r: 20, t: 10, b: 10 },
    font: { family: "system-ui, sans-serif", size: 12 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    colorway: COLOURS,
    showlegend: true,
    dragmode: false,
  };
  for (const axis of ["xaxis", "yaxis", "yaxis2"]) layout[axis] &&= { automargin: true, ...layout[axis] };
  byId(id).style.height = `${layout.height}px`;
  Plotly.react(id, traces, { ...shared, ...layout }, { responsive: true, displayModeBar: false });
}

// A loader's rows stand together under its name, the fastest loader first, and all that is not to be used last.
function grouped(shown) {
  const key = (cell) => `${cell.fault ? 1 : 0} ${cell.loader}`;
  const order = (a, b) => a.batch - b.batch || a.workers - b.workers || b.rate - a.rate;
  return distinct(shown.map(key)).map((each) => shown.filter((cell) => key(cell) === each).sort(order));
}

// Each row has its label above it, so that no width cuts a name. `traces` is given each cell's place, in pixels.
function drawRows(id, shown, value, traces, layout) {
  const annotations = [], places = new Map();
  let y = 0;
  function label(content, isBold, color) {
    const lines = folded(content);
    const html = lines.map((line) => (isBold ? `<b>${line}</b>` : line)).join("<br>");
    annotations.push({ text: html, font: { color }, y, x: 0, xref: "paper", xanchor: "left", yanchor: "top", align: "left", showarrow: false, borderpad: 0 });
    y += LINE * lines.length;
  }
  for (const group of grouped(shown)) {
    y += 8;
    label(group[0].loader, true, group[0].fault ? RED : INK);
    for (const cell of group) {
      const setup = [`batch ${cell.batch}`, `${cell.workers} worker${cell.workers === 1 ? "" : "s"}`, cell.options].filter(Boolean).join(", ");
      const remarks = [cell.fault, cell.recommended, ...cell.marks].filter(Boolean).join(", ");
      const sign = cell.fault ? "✗ " : cell.recommended ? "★ " : "";
      label(`${sign}${setup}${cell.rate ? `: ${value(cell)}` : ""}${remarks && ` · ${remarks}`}`, cell.recommended, cell.fault ? RED : INK);
      if (cell.rate) places.set(cell, (y += BAR) - BAR / 2 - 1);
    }
  }
  const drawn = traces([...places.keys()], [...places.values()]).map((trace) => ({ orientation: "h", hoverinfo: "skip", ...trace }));
  const frame = { height: y + 60, margin: { l: 12, r: 24, t: 0, b: 56 }, yaxis: { range: [y + 4, 0], visible: false } };
  draw(id, drawn, { ...frame, annotations, showlegend: false, ...layout });
}

const bars = (rows, y, x) => ({ type: "bar", x, y, width: 11, marker: { color: rows.map(colour) } });

function drawThroughput(shown) {
  const end = 1.25 * Math.max(...shown.map((cell) => cell.rate), 1);
  const value = (cell) => speed(cell) + (cell.interval ? ` (${cell.interval.map(figure).join(" to ")})` : "");
  drawRows("throughput", shown, value, (rows, y) => {
    const reach = (cell) => Math.min(cell.interval?.[1] ?? 0, 0.98 * end);
    const error_x = {
      array: rows.map((cell) => Math.max(reach(cell) - cell.rate, 0)),
      arrayminus: rows.map((cell) => Math.max(cell.rate - (cell.interval?.[0] ?? Infinity), 0)),
      color: INK, thickness: 1, width: 0,
    };
    const beyond = rows.map((cell) => (cell.interval?.[1] > reach(cell) ? reach(cell) : null));
    const arrows = { mode: "markers", x: beyond, y, marker: { symbol: "triangle-right", color: INK, size: 8 } };
    return [{ ...bars(rows, y, rows.map((cell) => cell.rate)), error_x }, arrows];
  }, { xaxis: { title: { text: "samples/s" }, range: [0, end] } });
}

function drawSteps(shown) {
  const timed = shown.filter((cell) => cell.stepMs.length || !cell.rate);
  const ends = timed.flatMap((cell) => cell.stepMs.slice(0, 5)).filter((ms) => ms > 0).map(Math.log10);
  const [low, high] = ends.length ? [Math.floor(Math.min(...ends)), Math.ceil(Math.max(...ends) + 0.01)] : [0, 1];
  const steps = (high - low) * 150 < byId("steps").clientWidth ? [1, 2, 5] : [1];
  const tickvals = Array.from({ length: high - low + 1 }, (_, at) => steps.map((step) => step * 10 ** (low + at))).flat();
  drawRows("steps", timed, (cell) => `${figure(cell.stepMs[2])} ms`, (rows, y) => rows.map((cell, at) => {
    const [lowerfence, q1, median, q3, upperfence] = cell.stepMs.map((ms) => [Math.max(ms, 10 ** low)]);
    return { type: "box", y: [y[at]], width: 11, lowerfence, q1, median, q3, upperfence, line: { width: 1, color: colour(cell) } };
  }), { xaxis: { title: { text: "ms" }, type: "log", range: [low, high], tickvals, ticktext: tickvals.map(figure) } });
}

function drawShuffle(shown) {
  const scored = shown.filter((cell) => cell.shuffle !== null);
  const points = grouped(scored).map((group) => ({
    name: folded(`${group[0].fault ? "✗ " : ""}${group[0].loader}`).join("<br>"),
    mode: "markers",
    x: group.map((cell) => cell.shuffle),
    y: group.map((cell) => cell.rate),
    marker: {
      color: colour(group[0]), opacity: 0.85,
      size: group.map((cell) => (cell.recommended ? 16 : 10)),
      symbol: group.map((cell) => (cell.fault ? "x" : cell.recommended ? "star" : "circle")),
    },
    hovertext: group.map((cell) => [text(cell.name), speed(cell), cell.fault, ...cell.marks].filter(Boolean).join("<br>")),
    hoverinfo: "text",
  }));
  draw("shuffle", points, {
    height: 400,
    xaxis: { title: { text: "shuffle score" }, range: [-0.04, 1.04], zeroline: false },
    yaxis: { title: { text: "samples/s" }, rangemode: "tozero" },
  });
}

function drawCharts() {
  const isChosen = (cell) => FILTERS.every((key) => ["", String(cell[key])].includes(byId(key).value));
  const matching = cells.filter((cell) => cell.view === byId("view").value && isChosen(cell));
  matching.sort((a, b) => Boolean(a.fault) - Boolean(b.fault) || b.rate - a.rate);
  const shown = matching.filter((cell, at) => at < MOST_ROWS || cell.recommended || cell.fault);
  const leftOut = `These are ${shown.length} of ${matching.length} set-ups: choose a loader or a batch size to see the slower ones.`;
  byId("left-out").textContent = shown.length < matching.length ? leftOut : shown.length ? "" : "No set-up matches the filters.";

  drawThroughput(shown);
  drawRows("stall", shown, (cell) => `${cell.stall.toFixed(1)}%`, (rows, y) => [bars(rows, y, rows.map((cell) => cell.stall))], {
    xaxis: { title: { text: "stall, %" }, range: [0, 100] },
    shapes: [{ type: "line", x0: 10, x1: 10, yref: "paper", y0: 0, y1: 1, layer: "below", line: { dash: "dash", width: 1, color: GREY } }],
  });
  drawSteps(shown);
  drawShuffle(shown);

  const timed = shown.filter((cell) => cell.rate);
  byId("cell").replaceChildren(...timed.map((cell) => new Option(cell.name, cells.indexOf(cell))));
  byId("cell").value = cells.indexOf(timed.find((cell) => String(cell.recommended).startsWith("recommended")) ?? timed[0]);
  drawCell();
}

function drawView() {
  for (const key of FILTERS) {
    const values = distinct(cells.filter((cell) => cell.view === byId("view").value).map((cell) => cell[key]));
    if (key !== "loader") values.sort((a, b) => a - b);
    byId(key).replaceChildren(new Option("all", ""), ...values.map((value) => new Option(value)));
    byId(key).parentNode.hidden = values.length < 2;
  }
  drawCharts();
}

function drawCell() {
  const { overTime, diagnosis } = cells[byId("cell").value] ?? { overTime: {}, diagnosis: "" };
  byId("diagnosis").textContent = diagnosis;
  const lines = [["gpu_util_pct", "GPU %"], ["cpu_util_pct", "node CPU %"], ["ram_used_gb", "node RAM GB"], ["gpu_mem_gb", "GPU GB"]]
    .filter(([key]) => overTime[key]?.some((value) => value !== null))
    .map(([key, name]) => {
      const isMemory = key.endsWith("gb");
      return { name, x: overTime.seconds, y: overTime[key], yaxis: isMemory ? "y2" : "y", line: { dash: isMemory ? "dot" : "solid" } };
    });
  draw("over-time", lines, {
    height: 320,
    xaxis: { title: { text: "seconds into the trial" }, rangemode: "tozero" },
    yaxis: { title: { text: "%" }, range: [0, 103] },
    yaxis2: { title: { text: "GB" }, overlaying: "y", side: "right", rangemode: "tozero", showgrid: false, tickmode: "auto" },
  });
}

function sortBy(heading) {
  const direction = heading.getAttribute("aria-sort") === "descending" ? 1 : -1;
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  const body = byId("cells").tBodies[0];
  const value = (row) => row.cells[heading.cellIndex].textContent;
  const UNITS = { k: 1e3, M: 1e6, G: 1e9, ms: 1e-3, min: 60, h: 3600, d: 86400 };
  const number = (content) => parseFloat(content.replaceAll(",", "")) * (UNITS[content.match(/^[\d.,]+ ?([a-z]*)/i)?.[1]] ?? 1);
  body.append(...[...body.rows].sort((first, second) => {
    const [a, b] = [value(first), value(second)];
    if (a === "-" || b === "-") return (a === "-") - (b === "-");
    return direction * (number(a) - number(b) || a.localeCompare(b));
  }));
}

// The clipboard's newer interface is refused to a page that is served without TLS.
function copy(button) {
  getSelection().selectAllChildren(button.nextElementSibling);
  button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
}

for (const heading of document.querySelectorAll("#cells th")) heading.addEventListener("click", () => sortBy(heading));
for (const button of document.querySelectorAll(".copyable button")) button.addEventListener("click", () => copy(button));
if (cells.length) {
  const views = distinct(cells.map((cell) => cell.view));
  byId("view").append(...views.map((view) => new Option(view)));
  byId("view").parentNode.hidden = views.length < 2;
  byId("view").addEventListener("change", drawView);
  for (const key of FILTERS) byId(key).addEventListener("change", drawCharts);
  byId("cell").addEventListener("change", drawCell);
  drawView();
  let width = innerWidth;
  addEventListener("resize", () => width !== innerWidth && ((width = innerWidth), drawCharts()));
  addEventListener("pageshow", () => setTimeout(drawCharts)); // after Back, a browser may have set the pickers
}
