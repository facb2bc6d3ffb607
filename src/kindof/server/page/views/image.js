// An image with boxes: solid blue for known objects, purple for prompted ones, and dashed orange for unknown ones.

import { h } from "../dom.js";
import { layOutLabels } from "./label-layout.js";

export const formatLabel = ({ known, label, guess }) => (known ? label : `unknown ${label}${guess ? `: ${guess}?` : ""}`);
export const getStyleClass = ({ known, prompted }) => (prompted ? "prompted" : known ? "known" : "unknown");

const toPercent = (fraction) => `${100 * fraction}%`;
const getArea = ({ box: [left, top, right, bottom] }) => (right - left) * (bottom - top);

/** Return the annotation that draws `detection`. */
export function annotateDetection(detection, attributes = {}) {
  const label = [detection.guess ? `${detection.guess}?` : formatLabel(detection), h("small", {}, detection.score.toFixed(2))];
  return { box: detection.box, styleClass: getStyleClass(detection), label, attributes };
}

/** Return the CSS position of a pixel xyxy box in an image of `width` x `height`. */
export function getBoxStyle([left, top, right, bottom], { width, height }) {
  const size = { width: toPercent((right - left) / width), height: toPercent((bottom - top) / height) };
  return { left: toPercent(left / width), top: toPercent(top / height), ...size };
}

/**
 * Render the image `src` of `size` with `annotations`: `{ box, styleClass, label, attributes }`.
 * A smaller box is above a larger one, and every label is above all boxes, so that each can be clicked.
 */
export function renderImage(src, size, annotations, { onload, ...attributes } = {}) {
  const boxes = annotations
    .toSorted((a, b) => getArea(b) - getArea(a))
    .map(({ box, styleClass, label, attributes }) =>
      h(`div.box.${styleClass}`, { ...attributes, style: getBoxStyle(box, size) }, label && h("span.tag", {}, label)),
    );
  const image = h("img", { src, alt: "This image cannot be read.", draggable: "false", onload, onerror: onload });
  return h("div.image", { key: src, style: { "--shape": size.width / size.height }, onrender: layOutLabels, ...attributes }, image, boxes);
}
