// Positions each box's label at its edge, where it covers no other label.

const MAX_STACKED_ROWS = 3;
const layoutKeys = new WeakMap();

const getArea = ({ width, height }) => width * height;

function getIntersection(a, b) {
  const width = Math.min(a.x + a.width, b.x + b.width) - Math.max(a.x, b.x);
  const height = Math.min(a.y + a.height, b.y + b.height) - Math.max(a.y, b.y);
  return Math.max(width, 0) * Math.max(height, 0);
}

/** Return the rectangles that a label can have, with their costs: first those on the edges of `box`. */
function listCandidates(box, { width, height }, frame) {
  const right = box.x + box.width;
  const bottom = box.y + box.height;
  const centerX = box.x + box.width / 2;
  const candidates = [];
  const add = (x, y, cost) => {
    const isInside = y >= 0 && y + height <= frame.height;
    if (isInside) candidates.push({ x: Math.max(0, Math.min(x, frame.width - width)), y, width, height, cost });
  };
  for (let row = 0; row < MAX_STACKED_ROWS; row++) {
    const offset = row * (height + 1);
    [box.y - height - offset, box.y + offset, bottom + offset, bottom - height - offset].forEach((y, yIndex) => {
      [box.x, right - width, centerX - width / 2, centerX, centerX - width].forEach((x, xIndex) => add(x, y, 20 * row + yIndex + 2 * xIndex));
    });
  }
  for (const y of [box.y, box.y + (box.height - height) / 2, bottom - height]) {
    if (right + width <= frame.width) add(right, y, 6);
    if (box.x >= width) add(box.x - width, y, 7);
  }
  return candidates;
}

/** Draw the shortest line from `box` to `label`, which has no length if they touch. */
function setLeaderLine(element, box, label) {
  const clamp = (value, start, length) => Math.max(start, Math.min(value, start + length));
  const x = clamp(label.x + label.width / 2, box.x, box.width);
  const y = clamp(label.y + label.height / 2, box.y, box.height);
  const dx = clamp(x, label.x, label.width) - x;
  const dy = clamp(y, label.y, label.height) - y;
  const line = { x: `${x - box.x}px`, y: `${y - box.y}px`, length: `${Math.hypot(dx, dy)}px`, angle: `${Math.atan2(dy, dx)}rad` };
  for (const [name, value] of Object.entries(line)) element.style.setProperty(`--line-${name}`, value);
}

/** Position the labels in `frame`. A label with no free position is hidden until its box is selected or hovered. */
export function layOutLabels(frame) {
  const bounds = frame.getBoundingClientRect();
  const items = [...frame.querySelectorAll(".tag")].map((label) => {
    const { x, y, width, height } = label.parentElement.getBoundingClientRect();
    return { label, size: label.getBoundingClientRect(), box: { x: x - bounds.x, y: y - bounds.y, width, height } };
  });
  const key = JSON.stringify(items.map(({ label, box }) => [label.textContent, box]));
  if (layoutKeys.get(frame) === key) return;
  layoutKeys.set(frame, key);
  const occupied = [];
  // A small box has the fewest positions, so it chooses first.
  for (const { label, size, box } of items.toSorted((a, b) => getArea(a.box) - getArea(b.box))) {
    const candidates = listCandidates(box, size, bounds);
    const getCost = (candidate) => items.reduce((sum, item) => sum + (20 * getIntersection(candidate, item.box)) / (getArea(item.box) || 1), candidate.cost);
    const free = candidates.filter((candidate) => occupied.every((other) => !getIntersection(candidate, other)));
    const [best] = free.map((candidate) => ({ ...candidate, cost: getCost(candidate) })).sort((a, b) => a.cost - b.cost);
    if (best) occupied.push(best);
    const { x, y } = best ?? candidates[0] ?? box;
    label.style.translate = `${x - box.x}px ${y - box.y}px`;
    setLeaderLine(label.parentElement, box, best ?? box);
    label.toggleAttribute("data-crowded", !best);
  }
}

addEventListener("resize", () => document.querySelectorAll(".image").forEach(layOutLabels));
