// The Try view: uploaded images, prompts, detections and each detection's profile.

import { h, revealCurrent } from "../dom.js";
import * as images from "../state/images.js";
import { state } from "../state/store.js";
import { openBoxEditor } from "./box-editor.js";
import { clickButton, handleSubmit, renderError, renderSpinner, renderTextField } from "./components.js";
import { annotateDetection, formatLabel, getBoxStyle, getStyleClass, renderImage } from "./image.js";

export const keyBindings = { j: () => images.moveImageSelection(1), k: () => images.moveImageSelection(-1), delete: clickButton("remove-image") };

const chooseFiles = clickButton("files");
const isSelected = (detection) => images.getDetectionKey(detection) === state.detectionKey;

export function renderView() {
  const onchange = ({ target }) => {
    images.addImages([...target.files]);
    target.value = "";
  };
  const accept = ["image/*", ...state.model.image_suffixes].join();
  const image = images.getCurrentImage();
  return [h("input", { id: "files", type: "file", accept, multiple: true, hidden: true, onchange }), image ? renderLayout(image) : renderDropzone()];
}

function renderDropzone() {
  const { megabytes, megapixels } = state.model.limits;
  return h(
    "div.dropzone.notice",
    {},
    h("img", { src: "page/icon.svg", alt: "" }),
    h("h1", {}, "Drop images or a directory here"),
    h("p", {}, "kindof detects the classes it knows, and assigns other objects to a group."),
    h("button.primary", { onclick: chooseFiles }, "Choose images"),
    h("p.hint", {}, `Up to ${megabytes} MB and ${megapixels} megapixels each. Nothing is stored.`),
  );
}

function renderLayout(image) {
  const prediction = images.getPrediction(image);
  const thumbnails = h(
    "div.thumbnails",
    {},
    h("div", { id: "thumbnails", onrender: revealCurrent }, state.images.map(renderThumbnail)),
    h("button.add", { "aria-label": "Add images", title: "Add images", onclick: chooseFiles }, "+"),
    h("button.remove", { id: "remove-image", title: `Remove ${image.name}`, onclick: () => images.removeImage(image) }, "Remove"),
  );
  const detections = h("div.detections", { id: "detections", tabindex: -1, onrender: revealCurrent }, renderDetections(image, prediction));
  const panel = h("aside.card.detection-panel", { tabindex: -1 }, state.model.prompts && renderPrompts(image, prediction), renderThreshold(), detections);
  return h("div.predict-layout", {}, h("div.viewer", { id: "viewer" }, renderViewer(image, prediction)), thumbnails, panel);
}

function renderThumbnail(image) {
  const attributes = { key: image.id, title: image.name, "aria-label": image.name, "aria-current": image.id === state.imageId };
  const content = image.preview ? h("img", { src: image.preview.url, alt: "", loading: "lazy" }) : image.error ? "!" : h("span.spinner");
  return h("button.thumbnail", { ...attributes, onclick: () => images.selectImage(image) }, content);
}

function renderViewer(image, { detections, size, isLoading }) {
  if (image.error) return renderError(image.name, image.error, () => images.retryImage(image));
  const annotations = detections.map((detection) => {
    const key = images.getDetectionKey(detection);
    return annotateDetection(detection, { key, "data-selected": isSelected(detection), onclick: () => images.toggleDetection(key) });
  });
  return [image.preview && renderImage(image.preview.url, size, annotations), isLoading && renderSpinner(`Processing ${image.name}`)];
}

function renderPrompts(image, { detections, size }) {
  const { texts, examples } = state.prompts;
  const openEditor = () =>
    openBoxEditor({
      title: "Add an example",
      src: image.preview.url,
      size,
      box: detections.find(isSelected)?.box,
      name: "",
      saveText: "Add",
      onSave: (box, name) => images.addExample(image, size, box, name),
    });
  const renderChip = (name, onclick, crop) => h("li", {}, crop, h("span.label", {}, name), h("button", { "aria-label": `Remove ${name}`, onclick }, "×"));
  const chips = [
    ...texts.map((text) => renderChip(text, () => images.removeTextPrompt(text))),
    ...examples.map((example) => renderChip(example.name, () => images.removeExample(example), renderExampleCrop(example))),
  ];
  const canAddExample = image.preview && examples.length < state.model.max_examples;
  return h(
    "div.prompts",
    {},
    h("div.row.spread", {}, h("label", { for: "prompt" }, "Also find"), h("button.link", { disabled: !canAddExample, onclick: openEditor }, "Draw an example")),
    h(
      "form.row",
      { onsubmit: handleSubmit(images.addTextPrompts) },
      renderTextField(state.promptDraft, images.editPromptDraft, { id: "prompt", placeholder: "penguin, traffic cone" }),
      h("button", {}, "Find"),
    ),
    chips.length > 0 && h("ul.chips", {}, chips),
  );
}

function renderExampleCrop({ url, box: [left, top, right, bottom], width, height }) {
  const style = getBoxStyle([-left, -top, width - left, height - top], { width: right - left, height: bottom - top });
  return h("span.example", {}, h("img", { src: url, alt: "", style }));
}

function renderThreshold() {
  const { known, unknown } = state.model.thresholds;
  const isDefault = state.threshold === null;
  // No default box scores lower than this, so moving the slider down removes none.
  const defaultPosition = Math.max(images.MIN_THRESHOLD, Math.floor(100 * Math.min(known, unknown) + 1e-6) / 100);
  const range = { id: "threshold", type: "range", min: images.MIN_THRESHOLD, max: 1, step: 0.01, value: state.threshold ?? defaultPosition };
  return h(
    "div.threshold",
    {},
    h(
      "div.row.spread",
      {},
      h("label", { for: "threshold" }, "Threshold", !isDefault && h("output", {}, state.threshold.toFixed(2))),
      isDefault
        ? h("small", { title: "The model's default thresholds" }, `known ${known.toFixed(2)} · unknown ${unknown.toFixed(2)}`)
        : h("button.link", { onclick: () => images.setThreshold(null) }, "Use the default"),
    ),
    h(isDefault ? "input.unset" : "input", { ...range, oninput: ({ target }) => images.setThreshold(target.valueAsNumber) }),
  );
}

function renderDetections(image, { detections, error, isLoading }) {
  if (image.error) return h("p.none", {}, "Nothing to show.");
  if (error) return renderError(null, error, () => images.retryImage(image));
  if (!detections.length) return isLoading ? [0, 1, 2].map(() => h("div.skeleton")) : h("p.none", {}, "Nothing was found. A lower threshold shows more.");
  const legend = ["known", "unknown", "prompted"].map((styleClass) => {
    const count = detections.filter((detection) => getStyleClass(detection) === styleClass).length;
    return count > 0 && h(`span.${styleClass}`, {}, h("i.swatch"), `${count} ${styleClass}`);
  });
  const rows = detections.map((detection) => {
    const key = images.getDetectionKey(detection);
    const content = [h("i.swatch"), h("span.label", {}, formatLabel(detection)), h("span.number", {}, detection.score.toFixed(2))];
    return h(
      `div.detection.${getStyleClass(detection)}`,
      { key, "aria-current": isSelected(detection) },
      h("button", { "aria-expanded": isSelected(detection), onclick: () => images.toggleDetection(key) }, content),
      isSelected(detection) && renderProfile(detection),
    );
  });
  return [h("p.legend", {}, legend), rows];
}

/** Render the levels from the root down. A level whose score is too low for the label is gray. */
function renderProfile({ path, profile, score }) {
  // JavaScript moves keys that look like numbers to the front, so the path gives the order.
  const names = new Set([...path, ...Object.keys(profile)].filter((name) => Object.hasOwn(profile, name)));
  const levels = [...names].map((name) =>
    h(
      path.includes(name) ? "div.level" : "div.level.low-confidence",
      {},
      h("span.label", { title: name }, name),
      h("progress", { value: profile[name], "aria-label": name }),
      h("span.number", {}, `${Math.round(100 * profile[name])}%`),
    ),
  );
  const explanation = `${score.toFixed(2)} is the confidence in this box, which the threshold applies to.`;
  return h("div.profile", {}, h("p.hint", {}, explanation, levels.length > 0 && " How well its content fits each kind:"), levels);
}
