// Page-wide input. One gesture is one action: a double click or a held key never acts twice.

import { addDroppedItems, addImages, setDragging } from "./state/images.js";
import { state } from "./state/store.js";

const DOUBLE_TAP_MS = 350;
const DOUBLE_TAP_PIXELS = 30;
const REPEATABLE_KEYS = /^(j|k|tab|arrow.*|page.*)$/;
const TEXT_FIELDS = "input:not([type=checkbox], [type=range])";
let previousClick = null;

function ignoreRepeatedClick(event) {
  if (!event.detail || !event.target.closest("button, a, .crop label, .box")) return; // a key press has no click count
  // Not every touch screen counts taps in `detail`. One tap on a label also clicks its input.
  const isDoubleTap =
    !event.target.matches("input") &&
    matchMedia("(pointer: coarse)").matches &&
    event.timeStamp - previousClick?.timeStamp < DOUBLE_TAP_MS &&
    Math.hypot(event.clientX - previousClick.clientX, event.clientY - previousClick.clientY) < DOUBLE_TAP_PIXELS;
  previousClick = event;
  if (event.detail > 1 || isDoubleTap) {
    event.preventDefault();
    event.stopPropagation();
  }
}

function handleKey(event, bindings) {
  if (!event.key || event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const key = event.key.toLowerCase();
  const isTyping = event.target.matches(TEXT_FIELDS);
  let action = Object.hasOwn(bindings, key) && bindings[key];
  if (isTyping && key !== "escape") action = null;
  else if (isTyping && !state.dialog) action = () => event.target.closest("[tabindex]").focus({ preventScroll: true });
  const isHeld = event.repeat && !REPEATABLE_KEYS.test(key);
  if (action || (isHeld && (key === "enter" || !isTyping))) event.preventDefault();
  if (action && !isHeld) action();
}

/** Register the listeners. `getKeyBindings()` returns the current actions by lowercase key name. */
export function listenForInput(getKeyBindings) {
  addEventListener("click", ignoreRepeatedClick, { capture: true });
  addEventListener("keydown", (event) => handleKey(event, getKeyBindings()));
  addEventListener("paste", ({ clipboardData }) => addImages([...clipboardData.files]));
  addEventListener("dragover", (event) => {
    event.preventDefault();
    setDragging(event.dataTransfer.types.includes("Files"));
  });
  addEventListener("dragleave", () => setDragging(false));
  addEventListener("drop", (event) => {
    event.preventDefault();
    setDragging(false);
    addDroppedItems([...event.dataTransfer.items]);
  });
  addEventListener("beforeunload", (event) => state.pending.length && event.preventDefault());
}
