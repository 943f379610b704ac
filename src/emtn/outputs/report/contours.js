// Marching squares: traces a plane's labels as vector contours, which stay thin at any zoom.

// For each corner pattern of a cell (8 top left, 4 top right, 2 bottom right, 1 bottom left), the
// pairs of edge midpoints to connect. Patterns 8 to 15 mirror 7 to 0.
const [TOP, RIGHT, BOTTOM, LEFT] = [[0.5, 0], [1, 0.5], [0.5, 1], [0, 0.5]];
const CELL_SEGMENTS = [
  [], [LEFT, BOTTOM], [BOTTOM, RIGHT], [LEFT, RIGHT], [TOP, RIGHT], [TOP, LEFT, BOTTOM, RIGHT],
  [TOP, BOTTOM], [TOP, LEFT],
];

// Returns one Path2D for each of `predicates`, which test a packed label. No contour is drawn next
// to a label for which the predicate returns null.
function traceContours({ width, height, labels }, predicates) {
  const paths = predicates.map(() => new Path2D());
  for (let y = 0; y < height - 1; y++) {
    for (let x = 0, index = y * width; x < width - 1; x++, index++) {
      const label = labels[index];
      if (label === labels[index + 1] && label === labels[index + width] && label === labels[index + width + 1]) continue;
      const corners = [label, labels[index + 1], labels[index + width + 1], labels[index + width]];
      predicates.forEach((predicate, pathIndex) => {
        const isInside = corners.map(predicate);
        if (isInside.includes(null)) return;
        const pattern = isInside.reduce((bits, bit) => 2 * bits + bit, 0);
        CELL_SEGMENTS[Math.min(pattern, 15 - pattern)].forEach(([dx, dy], pointIndex) =>
          paths[pathIndex][pointIndex % 2 ? "lineTo" : "moveTo"](x + 0.5 + dx, y + 0.5 + dy));
      });
    }
  }
  return paths;
}
