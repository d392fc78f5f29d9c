// Time-series charts with a cursor at the current step.

const CHART = { height: 104, left: 42, rightMargin: 10, top: 6, bottom: 88 };
const LINE_COLOR_COUNT = 12;
const formatNumber = (value) => String(Number(value.toPrecision(3)));

function getValueRange(chart) {
  if (chart.range) return chart.range;
  const values = [chart.lines.map((line) => line.values), chart.band ?? [], chart.target ?? 0].flat(2);
  const low = values.reduce((a, b) => Math.min(a, b), 0), high = values.reduce((a, b) => Math.max(a, b), 0);
  return [low, high > low ? high : low + 1];
}

// Return the figure and a function that moves its cursor. `seek` receives the step under a pressed pointer.
function drawChart(chart, steps, width, seek) {
  const { height, left, top, bottom } = CHART, right = width - CHART.rightMargin, [low, high] = getValueRange(chart);
  const x = (step) => left + (step / steps) * (right - left);
  const y = (value) => bottom - ((value - low) / (high - low)) * (bottom - top);
  const toPoints = (values) => values.flatMap((value, index) =>
    (chart.per_step ? [index, index + 1] : [index]).map((step) => [x(step), y(value)]));
  const createHorizontalLine = (value, name) =>
    createSvg("line", { x1: left, x2: right, y1: y(value), y2: y(value), stroke: getColor(name) });
  const plot = createSvg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": chart.title });

  for (const value of [low, high]) {
    const label = createSvg("text", { x: left - 5, y: y(value) + 3, "text-anchor": "end" }, formatNumber(value));
    plot.append(createHorizontalLine(value, "border"), label);
  }
  if (low < 0 && high > 0) plot.append(createHorizontalLine(0, "border"));
  const decade = 10 ** Math.max(0, Math.floor(Math.log10(steps / 5)));
  const tick = [1, 2, 5, 10].map((factor) => factor * decade).find((size) => steps / size <= 6);
  for (let step = 0; step <= steps; step += tick) {
    plot.append(createSvg("text", { x: x(step), y: height - 2, "text-anchor": "middle" }, String(step)));
  }
  if (chart.band) {
    const outline = [...toPoints(chart.band[0]), ...toPoints(chart.band[1]).reverse()];
    const style = { fill: getColor("predicted"), opacity: 0.22 };
    plot.append(createSvg("polygon", { class: "band", points: formatPoints(outline), ...style }));
  }
  if (chart.target) plot.append(createHorizontalLine(chart.target, "goal"));
  const entries = chart.lines.map((line, index) => {
    const name = line.role ?? `line${index % LINE_COLOR_COUNT}`;
    const points = formatPoints(toPoints(line.values));
    plot.append(createSvg("polyline", { points, stroke: getColor(name), "stroke-width": 1.5 }));
    return createLegendEntry(line.name, name);
  });
  const cursor = createSvg("line", { y1: top, y2: bottom, stroke: getColor("muted"), "stroke-dasharray": "2 3" });
  plot.append(cursor);
  plot.onpointerdown = plot.onpointermove = (event) => {
    const box = plot.getBoundingClientRect(), pointerX = ((event.clientX - box.left) / box.width) * width;
    if (event.buttons) seek(Math.round(((pointerX - left) / (right - left)) * steps));
  };

  const legend = createHtml("div", "", ...entries);
  legend.className = "legend";
  if (chart.band) legend.append(createHtml("i", "shaded: 90 % prediction interval"));
  if (chart.target) legend.append(createLegendEntry(`tolerance ${formatNumber(chart.target)}`, "goal"));
  function moveCursor(position) {
    cursor.setAttribute("transform", `translate(${x(position)})`);
    chart.lines.forEach((line, index) => {
      const value = line.values[chart.per_step ? Math.ceil(position) - 1 : Math.round(position)];
      entries[index].textContent = value === undefined ? line.name : `${line.name}: ${formatNumber(value)}`;
    });
  }
  return { figure: createHtml("figure", "", createHtml("h3", chart.title), plot, legend), moveCursor };
}
