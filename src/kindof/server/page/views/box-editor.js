// A dialog in which a box is drawn on an image, or typed.

import { h } from "../dom.js";
import { editDialog, openDialog, state } from "../state/store.js";
import { handleSubmit, renderTextField } from "./components.js";
import { renderImage } from "./image.js";

const EDGE_NAMES = ["Left", "Top", "Right", "Bottom"];
const MIN_DRAG_PIXELS = 4;

/** Open the editor on the image `src` of `size`. With `name`, it asks for one too. `onSave(box, name)` must close it. */
export function openBoxEditor({ box, ...options }) {
  const edges = box?.map((value, index) => clampEdge(value, index, options.size)) ?? ["", "", "", ""];
  openDialog({ render: renderBoxEditor, edges, initialEdges: edges, initialBox: box, dragStart: null, ...options });
}

const getLimit = (index, { width, height }) => (index % 2 ? height : width);
const clampEdge = (value, index, size) => Math.max(0, Math.min(Math.round(value), getLimit(index, size)));

function startDrag(event) {
  if (event.button) return;
  event.currentTarget.setPointerCapture(event.pointerId);
  editDialog({ dragStart: [event.clientX, event.clientY] });
}

function continueDrag({ currentTarget, clientX, clientY }) {
  const { dragStart, size } = state.dialog ?? {};
  if (!dragStart || Math.hypot(clientX - dragStart[0], clientY - dragStart[1]) < MIN_DRAG_PIXELS) return;
  const frame = currentTarget.getBoundingClientRect();
  const [left, right] = [dragStart[0], clientX].map((x) => ((x - frame.x) / frame.width) * size.width).sort((a, b) => a - b);
  const [top, bottom] = [dragStart[1], clientY].map((y) => ((y - frame.y) / frame.height) * size.height).sort((a, b) => a - b);
  editDialog({ edges: [left, top, right, bottom].map((value, index) => clampEdge(value, index, size)) });
}

function endDrag() {
  if (!state.dialog?.dragStart) return;
  editDialog({ dragStart: null });
  document.getElementById(state.dialog.name === "" ? "box-name" : "save-box").focus({ preventScroll: true });
}

function renderBoxEditor({ src, size, edges, initialEdges, initialBox, name, saveText, onSave }) {
  const box = (edges === initialEdges && initialBox) || edges.map(Number); // an unedited box is not rounded
  const isValid = !edges.includes("") && box[0] < box[2] && box[1] < box[3];
  const edgeFields = EDGE_NAMES.map((edgeName, index) => {
    const oninput = ({ target }) => editDialog({ edges: edges.with(index, target.value) });
    const input = h("input.text", { type: "number", min: 0, max: getLimit(index, size), required: true, value: edges[index], oninput });
    return h("label", {}, h("small", {}, edgeName), input);
  });
  const nameAttributes = { id: "box-name", required: true, pattern: ".*\\S.*", maxlength: 80 };
  const nameField = name != null && h("label.box-name", {}, h("small", {}, "Name"), renderTextField(name, (name) => editDialog({ name }), nameAttributes));
  const pointerHandlers = { onpointerdown: startDrag, onpointermove: continueDrag, onpointerup: endDrag, onpointercancel: endDrag };
  return h(
    "form.box-editor",
    { onsubmit: handleSubmit(() => onSave(box, name?.trim())) },
    h("p.hint", {}, "Drag across the object to draw its box."),
    renderImage(src, size, isValid ? [{ box, styleClass: "proposed.highlighted" }] : [], pointerHandlers),
    h("div.box-fields", {}, edgeFields, nameField, h("button.primary", { id: "save-box", disabled: !isValid }, saveText)),
  );
}
