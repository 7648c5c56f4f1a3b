"use strict";
const cells = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const distinct = (values) => [...new Set(values)];
const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6b6b6b", "#b8a800"];
const MOST_ROWS = 20;

// Plotly reads tags and templates in labels, and names are the user's.
const text = (label) => label.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);
const narrow = () => innerWidth < 600;

function tick(label) {
  const most = narrow() ? 20 : 48;
  const half = most / 2;
  return text(label.length > most ? `${label.slice(0, half)}…${label.slice(1 - half)}` : label);
}

function draw(id, traces, layout) {
  if (!byId(id)) return;
  const shared = {
    margin: { l: 10, r: 10, t: 30, b: 10 },
    font: { family: "system-ui, sans-serif", size: narrow() ? 11 : 13 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    colorway: COLOURS,
    showlegend: true,
    dragmode: false,
  };
  for (const axis of ["xaxis", "yaxis", "yaxis2"]) layout[axis] &&= { automargin: true, ...layout[axis] };
  Plotly.react(id, traces, { ...shared, ...layout }, { responsive: true, displayModeBar: false });
}

// One row for each set-up, fastest first, and in it one mark for each batch size.
function drawRows(id, shown, setups, trace, layout) {
  const batches = distinct(shown.map((cell) => cell.batch)).sort((a, b) => a - b);
  const traces = batches.map((batch) => {
    const mine = shown.filter((cell) => cell.batch === batch && setups.includes(cell.setup));
    return { name: `batch ${batch}`, orientation: "h", y: mine.map((cell) => setups.indexOf(cell.setup)), ...trace(mine) };
  });
  const yaxis = { tickvals: [...setups.keys()], ticktext: setups.map(tick), range: [setups.length - 0.5, -0.5] };
  const height = 110 + setups.length * (14 + 12 * batches.length);
  draw(id, traces, { height, yaxis: { ...yaxis, zeroline: false, showgrid: false, ticklabelstandoff: 6 }, ...layout });
}

const hover = (cell, what) => `${text(cell.name)}<br>${what}${cell.doubts.map((doubt) => `<br>${doubt}`).join("")}`;
const speed = (cell) => `${Math.round(cell.rate).toLocaleString("en")} samples/s`;

function bars(mine, value, describe) {
  return {
    type: "bar",
    x: mine.map(value),
    marker: { pattern: { shape: mine.map((cell) => (cell.doubts.length ? "/" : "")) } },
    hovertext: mine.map((cell) => hover(cell, describe(cell))),
    hoverinfo: "text",
  };
}

function drawView() {
  const shown = cells.filter((cell) => cell.view === byId("view").value).sort((a, b) => b.rate - a.rate);
  const every = distinct(shown.map((cell) => cell.setup));
  const setups = every.slice(0, MOST_ROWS);
  byId("left-out").textContent = every.length > MOST_ROWS ? `These are the fastest ${MOST_ROWS} of ${every.length} set-ups; the table has all.` : "";

  drawRows("throughput", shown, setups, (mine) => ({
    ...bars(mine, (cell) => cell.rate, speed),
    error_x: {
      array: mine.map((cell) => cell.interval && Math.max(cell.interval[1] - cell.rate, 0)),
      arrayminus: mine.map((cell) => cell.interval && Math.max(cell.rate - cell.interval[0], 0)),
      color: "#1c2430", thickness: 1, width: 2,
    },
  }), { xaxis: { title: { text: "samples/s" }, range: [0, 1.3 * shown[0].rate] } });

  drawRows("stall", shown, setups, (mine) => bars(mine, (cell) => cell.stall, (cell) => `${cell.stall.toFixed(1)}%`), {
    xaxis: { title: { text: "stall, %" }, range: [0, 100] },
    shapes: [{ type: "line", x0: 10, x1: 10, yref: "paper", y0: 0, y1: 1, line: { dash: "dash", width: 1 } }],
  });

  drawRows("steps", shown.filter((cell) => cell.stepMs.length), setups, (mine) => {
    const [lowerfence, q1, median, q3, upperfence] = [0, 1, 2, 3, 4].map((at) => mine.map((cell) => cell.stepMs[at]));
    return { type: "box", lowerfence, q1, median, q3, upperfence, line: { width: 1 } };
  }, { boxmode: "group", xaxis: { title: { text: "ms" }, type: "log", dtick: narrow() ? 1 : "D2", exponentformat: "none" } });

  const points = distinct(shown.map((cell) => cell.loader)).map((loader) => {
    const mine = shown.filter((cell) => cell.loader === loader && cell.shuffle !== null);
    return {
      name: tick(loader),
      mode: "markers",
      x: mine.map((cell) => cell.shuffle),
      y: mine.map((cell) => cell.rate),
      marker: { size: 10, opacity: 0.8, symbol: mine.map((cell) => (cell.doubts.length ? "circle-open" : "circle")) },
      hovertext: mine.map((cell) => hover(cell, speed(cell))),
      hoverinfo: "text",
    };
  });
  draw("shuffle", points, {
    height: 400,
    xaxis: { title: { text: "shuffle score" }, range: [-0.04, 1.04], zeroline: false },
    yaxis: { title: { text: "samples/s" }, rangemode: "tozero" },
  });

  byId("cell").replaceChildren(...shown.map((cell) => new Option(cell.name, cells.indexOf(cell))));
  byId("cell").value = cells.indexOf(shown.find((cell) => cell.recommended) ?? shown[0]);
  drawCell();
}

function drawCell() {
  const { overTime, diagnosis } = cells[byId("cell").value];
  byId("diagnosis").textContent = diagnosis;
  const lines = [["gpu_util_pct", "GPU %"], ["cpu_util_pct", "CPU %"], ["ram_used_gb", "RAM GB"], ["gpu_mem_gb", "GPU GB"]]
    .filter(([key]) => overTime[key].some((value) => value !== null))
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
  const number = (content) => Number(content.replace(/[,±%*]/g, ""));
  body.append(...[...body.rows].sort((first, second) => {
    const [a, b] = [value(first), value(second)];
    if (a === "-" || b === "-") return (a === "-") - (b === "-");
    return direction * (number(a) - number(b) || a.localeCompare(b));
  }));
}

for (const heading of document.querySelectorAll("#cells th")) heading.addEventListener("click", () => sortBy(heading));
if (cells.length) {
  const views = distinct(cells.map((cell) => cell.view));
  byId("view").append(...views.map((view) => new Option(view)));
  byId("views").hidden = views.length < 2;
  byId("view").addEventListener("change", drawView);
  byId("cell").addEventListener("change", drawCell);
  drawView();
}
