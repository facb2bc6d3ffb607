// A virtual DOM. Elements are updated in place, so they keep their focus, scroll position and images.
// Strings become text nodes, so that a name is never parsed as HTML.

const LIVE_PROPERTIES = ["value", "checked"]; // the user also changes these
const renderedNodes = new WeakMap();

const flatten = (children) => children.flat(Infinity).filter((child) => child !== false && child != null && child !== "");

/**
 * Describe an element, as in `h("p.hint", { title: "…" }, "text", child)`. Skips false, null and empty children.
 * `attributes` can also have `key` (its identity among its siblings), `style` (an object), event handlers, and
 * `onrender(element)`, which is called after each render.
 */
export function h(selector, { key, onrender, style = {}, ...attributes } = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  attributes.class = classes.join(" ") || null;
  return { tag, key: `${tag}:${key ?? attributes.id ?? classes[0]}`, onrender, style, attributes, children: flatten(children) };
}

/** Make the children of `root` match `nodes`. If the focused element is gone, its nearest focusable ancestor gets the focus. */
export function render(root, nodes) {
  const focusPath = [];
  for (let element = document.activeElement; root.contains(element); element = element.parentElement) focusPath.push(element);
  const callbacks = [];
  patchChildren(root, flatten(nodes), callbacks);
  for (const callback of callbacks) callback();
  if (document.activeElement === document.body || document.activeElement.disabled) {
    focusPath.find((element) => element.isConnected && element.matches("[tabindex]:not(:disabled)"))?.focus({ preventScroll: true });
  }
}

function patchChildren(parent, nodes, callbacks) {
  const candidates = Map.groupBy(parent.childNodes, (child) => renderedNodes.get(child)?.key);
  const children = nodes.map((node) => candidates.get(node.key)?.shift() ?? (node.tag ? document.createElement(node.tag) : new Text()));
  for (const unused of [...candidates.values()].flat()) unused.remove();
  let next = parent.firstChild;
  children.forEach((child, index) => {
    const node = nodes[index];
    if (node.tag) patchElement(child, node, callbacks);
    else if (child.data !== String(node)) child.data = node;
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  });
}

function patchElement(element, node, callbacks) {
  const previous = renderedNodes.get(element) ?? { attributes: {}, style: {} };
  renderedNodes.set(element, node);
  for (const name of Object.keys({ ...previous.attributes, ...node.attributes })) {
    const value = node.attributes[name];
    if (LIVE_PROPERTIES.includes(name)) {
      if (String(element[name]) !== String(value)) element[name] = value;
    } else if (value === previous.attributes[name]) continue;
    else if (name.startsWith("on")) element[name] = value;
    else if (value == null || (value === false && !name.startsWith("aria-"))) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
  for (const name of Object.keys({ ...previous.style, ...node.style })) {
    if (node.style[name] !== previous.style[name]) element.style.setProperty(name, node.style[name] ?? null);
  }
  patchChildren(element, node.children, callbacks);
  if (node.onrender) callbacks.push(() => node.onrender(element));
}

const revealedChildren = new WeakMap();

/** Scroll `container`, and never the page, to its current item when that changes. */
export function revealCurrent(container) {
  const current = container.querySelector("[aria-current=true]");
  if (revealedChildren.get(container) === current) return;
  if (current && revealedChildren.get(container) === document.activeElement) current.focus({ preventScroll: true });
  revealedChildren.set(container, current);
  if (!current) return;
  const inner = current.getBoundingClientRect();
  const outer = container.getBoundingClientRect();
  const margin = 12;
  const getOffset = (start, end) => Math.min(inner[start] - outer[start] - margin, Math.max(0, inner[end] - outer[end] + margin));
  container.scrollBy(getOffset("left", "right"), getOffset("top", "bottom"));
}
