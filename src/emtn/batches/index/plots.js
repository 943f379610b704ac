/* The cohort's plots. Each function returns SVG elements for a 360 x 190 view box. */

const PLOT = { width: 360, height: 190, left: 44, right: 344, top: 8, bottom: 152 };
const PERCENT_BIN_EDGES = [0, 1, 5, 10, 20, 30, 40, 60, 100];
const PERCENT_RESOLUTION = 0.0001; // results store four decimals
const MAX_GROUP_COUNT = 6;
const MAX_LARGE_DOT_COUNT = 500;
const MAX_LABEL_LENGTH = 52;
const GOLDEN_RATIO_FRACTION = 0.618; // spreads consecutive dots evenly across a strip

function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function createLabel(x, y, text, anchor = "middle") {
  const shortText = text.length > MAX_LABEL_LENGTH ? `${text.slice(0, MAX_LABEL_LENGTH - 1)}…` : text;
  return createSvgElement("text", { x, y, "text-anchor": anchor }, shortText);
}

function createAxisTitle(text) {
  return createLabel((PLOT.left + PLOT.right) / 2, PLOT.height - 4, text);
}

/** Return round ticks that span `values`, and the linear map of that span onto `start`..`end`. */
function createScale(values, start, end, minStep = 0) {
  const [min, max] = [Math.min, Math.max].map((select) => values.reduce((a, b) => select(a, b)));
  const targetStep = Math.max((max - min) / 4, minStep) || 1;
  const step = [1, 2, 5, 10]
    .map((factor) => factor * 10 ** Math.floor(Math.log10(targetStep)))
    .find((candidate) => candidate >= targetStep);
  const firstIndex = Math.floor(min / step);
  const stepCount = Math.max(1, Math.ceil(max / step) - firstIndex);
  return {
    ticks: Array.from({ length: stepCount + 1 }, (_, index) => Number(((firstIndex + index) * step).toPrecision(12))),
    getPosition: (value) => start + ((value / step - firstIndex) / stepCount) * (end - start),
  };
}

function drawYAxis({ ticks, getPosition }) {
  return ticks.flatMap((tick) => [
    createSvgElement("path", { class: "grid", d: `M${PLOT.left} ${getPosition(tick)}H${PLOT.right}` }),
    createLabel(PLOT.left - 6, getPosition(tick) + 4, String(tick), "end"),
  ]);
}

function drawXAxis({ ticks, getPosition }, formatTick = String) {
  return ticks.map((tick) => createLabel(getPosition(tick), PLOT.bottom + 15, formatTick(tick)));
}

/** Return a focusable group of `children` that calls `onSelect` on click, Enter or Space. */
function createBarButton(children, label, count, onSelect) {
  const title = createSvgElement("title", {}, `${label}: ${formatCount(count)} scans`);
  const group = createSvgElement("g", { role: "button", tabindex: 0, "data-label": label }, title, ...children);
  group.addEventListener("click", onSelect);
  group.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    onSelect();
  });
  return group;
}

/** Draw a histogram of percentages. `onSelect` receives the range filter of a bar. */
function drawHistogram(values, onSelect) {
  const bins = PERCENT_BIN_EDGES.slice(1).map((upperEdge, index) => {
    const min = PERCENT_BIN_EDGES[index];
    const filter = { min, max: upperEdge === 100 ? 100 : Number((upperEdge - PERCENT_RESOLUTION).toFixed(4)) };
    return { label: `${min}–${upperEdge}%`, filter, count: values.filter(compileFilter(filter)).length };
  });
  const yScale = createScale([0, ...bins.map(({ count }) => count)], PLOT.bottom, PLOT.top, 1);
  const width = (PLOT.right - PLOT.left) / bins.length;
  const bars = bins.map(({ label, filter, count }, index) => {
    const [x, y] = [PLOT.left + index * width, yScale.getPosition(count)];
    return createBarButton([
      createSvgElement("rect", { class: "target", x, y: 0, width, height: PLOT.bottom + 20 }),
      createSvgElement("rect", { class: "count", x: x + 3, y, width: width - 6, height: PLOT.bottom - y }),
    ], label, count, () => onSelect(filter));
  });
  const edgeScale = {
    ticks: PERCENT_BIN_EDGES,
    getPosition: (edge) => PLOT.left + PERCENT_BIN_EDGES.indexOf(edge) * width,
  };
  return [...drawYAxis(yScale), ...drawXAxis(edgeScale), ...bars, createAxisTitle("Per cent of the lung")];
}

/** Return at most MAX_GROUP_COUNT groups of categories; the last one pools any excess. */
function groupCategories(values, column) {
  const groups = countCategories(values, column).map(([name, count]) => (
    { label: name || "(blank)", categories: [name], count }));
  if (groups.length <= MAX_GROUP_COUNT) return groups;
  const pooled = groups.splice(MAX_GROUP_COUNT - 1);
  return [...groups, {
    label: `(${formatCount(pooled.length)} others)`,
    categories: pooled.flatMap(({ categories }) => categories),
    count: pooled.reduce((sum, { count }) => sum + count, 0),
  }];
}

/** Draw one bar for each category. `onSelect` receives the category filter of a bar. */
function drawBarChart(values, column, onSelect) {
  const groups = groupCategories(values, column);
  const maxCount = Math.max(...groups.map(({ count }) => count));
  const height = PLOT.height / Math.max(groups.length, 5);
  return groups.map(({ label, categories, count }, index) => {
    const [y, width] = [index * height, (PLOT.width * count) / maxCount];
    return createBarButton([
      createSvgElement("rect", { class: "target", x: 0, y, width: PLOT.width, height }),
      createSvgElement("rect", { class: "count", x: 0, y: y + 18, width, height: height - 24 }),
      createLabel(0, y + 13, label, "start"),
      createLabel(PLOT.width, y + 13, formatCount(count), "end"),
    ], label, count, () => onSelect({ categories }));
  });
}

/** Lay out samples { row, measurement, covariate } with a number or date covariate on x. */
function layOutScatterPlot(samples, measurementColumn, covariateColumn) {
  const MILLISECONDS_PER_DAY = 86_400_000;
  const isDate = covariateColumn.type === "date";
  const xValues = samples.map(({ covariate }) => (isDate ? Date.parse(covariate) / MILLISECONDS_PER_DAY : covariate));
  const formatDay = (day) => new Date(day * MILLISECONDS_PER_DAY).toISOString().slice(0, 10);
  const xScale = isDate
    ? createScale(xValues, PLOT.left + 6, PLOT.right - 18, 1)
    : createScale(xValues, PLOT.left + 6, PLOT.right - 6);
  const yScale = createScale(samples.map(({ measurement }) => measurement), PLOT.bottom, PLOT.top);
  // Dates are too wide for a label at every tick.
  const xTicks = xScale.ticks.filter((_, index) => !isDate || index % 2 === 0);
  return {
    points: samples.map((sample, index) => (
      { ...sample, x: xScale.getPosition(xValues[index]), y: yScale.getPosition(sample.measurement) })),
    axes: [
      ...drawYAxis(yScale),
      ...drawXAxis({ ...xScale, ticks: xTicks }, isDate ? formatDay : String),
      createAxisTitle(covariateColumn.label),
    ],
  };
}

/** Lay out the same samples as one horizontal strip for each category, so that labels fit. */
function layOutStripPlot(samples, measurementColumn, covariateColumn) {
  const groups = groupCategories(samples.map(({ covariate }) => covariate), covariateColumn);
  const groupIndices = new Map(groups.flatMap(({ categories }, index) => categories.map((name) => [name, index])));
  const xScale = createScale(samples.map(({ measurement }) => measurement), 16, PLOT.right);
  const height = PLOT.bottom / groups.length;
  const labelHeight = 17;
  return {
    points: samples.map((sample, index) => {
      const jitter = ((index * GOLDEN_RATIO_FRACTION) % 1) * (height - labelHeight - 4);
      const y = groupIndices.get(sample.covariate) * height + labelHeight + jitter;
      return { ...sample, x: xScale.getPosition(sample.measurement), y };
    }),
    axes: [
      ...groups.flatMap(({ label, count }, index) => [
        createLabel(0, index * height + 11, `${label} (${formatCount(count)})`, "start"),
        createSvgElement("path", { class: "grid", d: `M0 ${(index + 1) * height}H${PLOT.width}` }),
      ]),
      ...drawXAxis(xScale),
      createAxisTitle(measurementColumn.label),
    ],
  };
}

/** Draw the dots as one path for each row state, which stays fast for 10,000 scans. */
function drawDots(points) {
  return ["ok", "flagged"].map((state) => createSvgElement("path", {
    class: `dots ${state}`,
    "stroke-width": points.length > MAX_LARGE_DOT_COUNT ? 3 : 7,
    d: points.filter(({ row }) => row.state === state).map(({ x, y }) => `M${x.toFixed(1)} ${y.toFixed(1)}h0`).join(""),
  }));
}
