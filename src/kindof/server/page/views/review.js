// The layout that the reviews of groups and of findings share.

import { h, revealCurrent } from "../dom.js";
import { canUndo, editDraft, removeFailure, selectItem, undoDecision } from "../state/decisions.js";
import { state } from "../state/store.js";
import { clickButton, handleSubmit, renderTextField } from "./components.js";

export const focusNameField = () => document.getElementById("name")?.select();
export const sharedKeyBindings = { n: focusNameField, u: clickButton("undo") };

export const renderBadge = ({ state }) => state !== "open" && h(`span.badge.${state}`, {}, state);

/** Render a row of the item list. */
export function renderRow({ key, itemState, isSelected, cover, title, summary }, attributes) {
  return h(
    `button.group.${itemState}`,
    { key, "aria-current": isSelected, ...attributes },
    h("span.cover", {}, cover.map((src) => h("img", { loading: "lazy", src, alt: "", draggable: "false" }))),
    h("span.caption", {}, h("b", {}, title), h("small", {}, summary)),
  );
}

/** Render the name field. It stays, read-only, when nothing is selected, so that typed letters do not become shortcuts. */
export function renderNameForm({ text, isEditable, placeholder, names, onSubmit }, button) {
  const attributes = { id: "name", list: "names", "aria-label": "Class name", placeholder, required: true, readonly: !isEditable };
  const submit = () => {
    if (matchMedia("(pointer: coarse)").matches) document.activeElement.blur(); // the on-screen keyboard would hide the next item
    onSubmit();
  };
  const options = [...new Set(names)].map((value) => h("option", { value }));
  return h("form.row", { onsubmit: handleSubmit(submit) }, renderTextField(text, editDraft, attributes), h("datalist", { id: "names" }, options), button);
}

function renderFailure(failure) {
  const { decision, run, message } = failure;
  const showItem = () => {
    removeFailure(failure);
    selectItem(decision.item, decision.draft ?? null);
    if (decision.draft) focusNameField();
  };
  return h(
    "div.callout.failed.row",
    { role: "alert" },
    h("p", {}, h("b", {}, `Not saved: ${decision.title}${decision.draft ? ` as “${decision.draft}”` : ""}. `), message),
    run === state.review?.run && h("a.link", { href: "#review", onclick: showItem }, "Go to it"),
    h("button.link", { onclick: () => removeFailure(failure) }, "Close"),
  );
}

export const renderFailures = () => state.failures.map(renderFailure);

/** Render the list of `rows` beside the selected item's `title`, `form`, `buttons` and `content`. */
export function renderReviewLayout({ decidedCount, totalCount, nextStep, note, rows, title, form, buttons, content, keys }) {
  const { undo } = state.review;
  const saveStatus = state.pending.length ? "Saving…" : state.failures.length ? h("span.error", {}, "Not saved") : undo && "✓ Saved";
  const undoButton = h("button", { id: "undo", disabled: !canUndo(), title: undo && `Undo: ${undo}`, onclick: undoDecision }, "Undo");
  const progress = h(
    "div.review-progress",
    {},
    h("div.row.spread", {}, h("b", { id: "review-progress" }, `${decidedCount} of ${totalCount} decided`), nextStep),
    h("progress", { max: totalCount, value: decidedCount, "aria-labelledby": "review-progress" }),
    note,
  );
  const header = h(
    "header",
    {},
    h("div.title", { id: "group-title" }, title),
    h("span.saved", { id: "saved", role: "status" }, saveStatus),
    h("div.actions", {}, form, h("div.row", {}, buttons, undoButton)),
  );
  const keyHints = Object.entries(keys).map(([names, action]) => h("span", {}, names.split(" ").map((name) => h("kbd", {}, name)), ` ${action}`));
  return h(
    "div.review-layout",
    {},
    h("aside.group-panel.card", { tabindex: -1 }, progress, h("div.groups", { id: "groups", onrender: revealCurrent }, rows)),
    h("div.crop-panel.card", { tabindex: -1 }, header, content, h("footer.keys", {}, keyHints)),
  );
}
