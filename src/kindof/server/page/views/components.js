// Elements that several views share.

import { h } from "../dom.js";

export const formatCount = (number, noun, plural = `${noun}s`) => `${number} ${number === 1 ? noun : plural}`;
export const renderSpinner = (text) => h("p.loading", { role: "status" }, h("span.spinner"), h("span.label", {}, text));

/** Return a submit handler that calls `action` instead of loading a page. */
export const handleSubmit = (action) => (event) => {
  event.preventDefault();
  action();
};

/** Return a key action that clicks the button `id`, unless that is absent or disabled. */
export const clickButton = (id) => () => document.getElementById(id)?.click();

/** Render the empty state of a view. */
export function renderNotice(title, text, ...actions) {
  return h("div.notice.card", {}, h("img", { src: "page/icon.svg", alt: "" }), h("h1", {}, title), h("p", {}, text), actions);
}

export function renderError(title, error, retry) {
  const isRetryable = ![400, 413, 415].includes(error.status);
  const message = [title && h("h2", {}, title), h("p", {}, error.message)];
  return h("div.notice", { role: "alert" }, h("span.error-icon", {}, "!"), message, isRetryable && h("button", { onclick: retry }, "Try again"));
}

export const renderHeading = (title, text, action) => h("div.row.spread.heading", {}, h("div", {}, h("h1", {}, title), h("p", {}, text)), action);

/** Render a field whose text is `value`, and that reports each edit to `onEdit`. */
export function renderTextField(value, onEdit, attributes) {
  const noCorrection = { autocomplete: "off", autocapitalize: "none", spellcheck: "false" };
  return h("input.text", { ...noCorrection, ...attributes, value, oninput: ({ target }) => onEdit(target.value) });
}
