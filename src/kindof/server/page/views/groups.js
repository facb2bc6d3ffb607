// The Review view of discovered groups.

import { h } from "../dom.js";
import { editDraft, getRunUrl, selectItem } from "../state/decisions.js";
import * as groups from "../state/groups.js";
import { editDialog, openDialog, state } from "../state/store.js";
import { openBoxEditor } from "./box-editor.js";
import { clickButton, formatCount, renderError, renderNotice } from "./components.js";
import { focusNameField, renderBadge, renderNameForm, renderReviewLayout, renderRow, sharedKeyBindings } from "./review.js";

const CROPS_PER_PAGE = 200;
const MAX_SKELETONS = 24;
const KEY_HINTS = { "J K": "group", N: "name", Esc: "stop typing", M: "merge", D: "dismiss", R: "reopen", U: "undo", "← →": "crop", Space: "select", B: "box" };

function moveFocus(selector, offset) {
  const elements = [...document.querySelectorAll(selector)];
  const index = elements.findIndex((element) => element.contains(document.activeElement));
  const next = elements[index < 0 ? 0 : index + offset];
  (next?.querySelector("input") ?? next)?.focus();
}

const countColumns = () => getComputedStyle(document.getElementById("crops")).gridTemplateColumns.split(" ").length;
const openFocusedCrop = () => (document.activeElement.closest(".crop") ?? document).querySelector(".source")?.click();

export const keyBindings = {
  ...sharedKeyBindings,
  j: () => groups.moveGroupSelection(1),
  k: () => groups.moveGroupSelection(-1),
  s: clickButton("suggestion"),
  m: clickButton("merge"),
  d: clickButton("dismiss"),
  r: clickButton("reopen"),
  b: openFocusedCrop,
  o: openFocusedCrop,
  arrowleft: () => moveFocus(".crop", -1),
  arrowright: () => moveFocus(".crop", 1),
  arrowup: () => document.querySelector(".crop") && moveFocus(".crop", -countColumns()),
  arrowdown: () => document.querySelector(".crop") && moveFocus(".crop", countColumns()),
};

const getTitle = (group) => (group.state === "named" ? group.name : groups.formatNumbers(group));

export function renderView() {
  const all = groups.getGroups();
  if (!all.length) return renderNotice("No unknown object recurs", "Run kindof discover again with a lower --similarity or --threshold.");
  const group = all.find(({ parts }) => parts.includes(state.selected));
  const decidedCount = all.filter(({ state }) => state !== "open").length;
  const names = [group?.suggested_name ?? [], all.filter(({ state }) => state === "named").map(getTitle), state.model.classes].flat();
  const renderButton = (id, text, title, isEnabled, action) => h("button", { id, title, disabled: !isEnabled, onclick: () => action(group) }, text);
  const form = { text: groups.getNameText(group), isEditable: group, placeholder: group && "What are these?", names };
  return renderReviewLayout({
    decidedCount,
    totalCount: all.length,
    nextStep: h("a", { href: "#learn" }, "Learn →"),
    rows: all.map((other) => {
      const tabindex = other === (group ?? all[0]) ? 0 : -1;
      return renderGroupRow(other, other === group, { tabindex, onclick: () => selectItem(other.parts[0]) });
    }),
    title: group ? renderTitle(group) : [h("h1", {}, "No group is selected"), h("p", {}, "Choose one to see its crops.")],
    form: renderNameForm({ ...form, onSubmit: () => groups.nameGroup(group) }, h("button.primary", { disabled: !group }, "Name")),
    buttons: [
      renderButton("merge", "Merge", "Join this group to another", group && all.length > 1, openMergeDialog),
      renderButton("dismiss", "Dismiss", "Train the model not to report these", group && groups.canDismiss(group), groups.dismissGroup),
      renderButton("reopen", "Reopen", "Revert the dismissal, or the name and merges", group && (group.state !== "open" || group.parts.length > 1), groups.reopenGroup),
    ],
    content: group ? h("div.crops", { id: "crops", key: group.parts.join() }, renderCrops(group)) : decidedCount === all.length && renderCompletion(),
    keys: KEY_HINTS,
  });
}

const renderCompletion = () =>
  renderNotice("Every group is decided", "The model can now learn these decisions.", h("a.button.primary", { href: "#learn" }, "Go to Learn"));

function renderTitle(group) {
  // A suggestion only fills the field, so that Enter alone never saves a name that the user did not choose.
  const useSuggestion = () => {
    editDraft(group.suggested_name);
    focusNameField();
  };
  const hasSuggestion = group.state === "open" && group.suggested_name;
  const suggestion = hasSuggestion && h("button.suggestion", { id: "suggestion", title: "Use this name", onclick: useSuggestion }, `Suggested: ${group.suggested_name}`, h("kbd", {}, "S"));
  const summary = `unknown ${group.kind} · ${group.ticked} of ${formatCount(group.crops, "crop")} selected`;
  const hint = group.state === "dismissed" ? "The model will learn not to report these." : "Deselect any that do not belong.";
  return [h("h1", {}, getTitle(group)), renderBadge(group), suggestion || null, h("p", {}, `${summary}. ${hint}`)];
}

function renderGroupRow(group, isSelected, attributes) {
  const description = group.state === "named" ? groups.formatNumbers(group) : group.suggested_name ? `${group.suggested_name}?` : group.kind;
  const cover = group.cover.map((id) => getRunUrl(`crops/${id}?${group.digest}`));
  const summary = `${formatCount(group.ticked, "crop")} · ${description}`;
  return renderRow({ key: group.parts[0], itemState: group.state, isSelected, cover, title: getTitle(group), summary }, attributes);
}

function renderCrops(group) {
  const crops = groups.getCrops(group);
  if (!crops) return Array.from({ length: Math.min(group.crops, MAX_SKELETONS) }, () => h("div.skeleton"));
  if (crops.error) return renderError(null, crops.error, groups.reloadCrops);
  const visible = crops.items.slice(0, state.cropPageCount * CROPS_PER_PAGE);
  const remainingCount = crops.items.length - visible.length;
  return [visible.map((crop) => renderCrop(group, crop)), remainingCount > 0 && h("button.more", { onclick: groups.showMoreCrops }, `${remainingCount} more`)];
}

function renderCrop(group, crop) {
  const onchange = ({ target }) => groups.selectCrop(group, crop, target.checked);
  const checkbox = h("input", { type: "checkbox", checked: crop.ticked, "aria-label": `Crop ${crop.id}`, onchange });
  const image = h("img", { loading: "lazy", src: getRunUrl(`crops/${crop.id}?${crop.box}`), alt: "", draggable: "false" });
  const src = getRunUrl(`photographs/${crop.photograph}`);
  const onSave = (box) => groups.redrawCrop(group, crop, box);
  const onclick = () => openBoxEditor({ title: crop.file, src, size: crop, box: crop.box, saveText: "Save box", onSave });
  const source = h("button.source", { tabindex: -1, title: `Show ${crop.file}, and redraw the box`, onclick }, h("span", {}, crop.file), "↗");
  return h("div.crop", { key: crop.id }, h("label", {}, image, checkbox), source);
}

function openMergeDialog(group) {
  const offsets = Object.entries({ j: 1, k: -1, arrowdown: 1, arrowup: -1 });
  const dialogKeyBindings = Object.fromEntries(offsets.map(([key, offset]) => [key, () => moveFocus("dialog .group", offset)]));
  const others = groups.getGroups().filter(({ parts }) => parts[0] !== group.parts[0]);
  openDialog({ title: `Merge ${getTitle(group)} into`, render: renderMergeDialog, keyBindings: dialogKeyBindings, group, others });
}

/** List the other groups. If both groups have a name, ask which to keep. */
function renderMergeDialog({ group, others, target }) {
  if (target) {
    const renderChoice = (source, kept) => renderGroupRow(kept, false, { onclick: () => groups.mergeGroups(source, kept) });
    return h("div.groups.choices", { key: "names" }, renderChoice(group, target), renderChoice(target, group));
  }
  const chooseTarget = (other) => {
    if (group.state !== "named" || other.state !== "named") return groups.mergeGroups(group, other);
    editDialog({ title: "Which name do you want to keep?", target: other });
    moveFocus("dialog .group", 0);
  };
  return h("div.groups.choices", {}, others.map((other, index) => renderGroupRow(other, false, { autofocus: !index, onclick: () => chooseTarget(other) })));
}
