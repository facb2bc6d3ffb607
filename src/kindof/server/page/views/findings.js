// The Review view of an audit's findings.

import { h } from "../dom.js";
import { getRunUrl, selectItem } from "../state/decisions.js";
import * as findings from "../state/findings.js";
import { state } from "../state/store.js";
import { openBoxEditor } from "./box-editor.js";
import { clickButton, formatCount, renderError, renderNotice, renderSpinner } from "./components.js";
import { renderImage } from "./image.js";
import { focusNameField, renderBadge, renderNameForm, renderReviewLayout, renderRow, sharedKeyBindings } from "./review.js";

const KEY_HINTS = { "J K": "finding", A: "accept", R: "reject", B: "box", N: "class", Esc: "stop typing", O: "reopen", U: "undo", W: "write" };

export const keyBindings = {
  ...sharedKeyBindings,
  j: () => findings.moveFindingSelection(1),
  k: () => findings.moveFindingSelection(-1),
  a: clickButton("accept"),
  r: clickButton("reject"),
  b: clickButton("redraw"),
  o: clickButton("reopen"),
  w: clickButton("write"),
};

/** Return the title of `finding`, and what accepting it does. */
function describeFinding({ kind, label, original_label: originalLabel }) {
  return {
    missing: [`Missing ${label}`, "adds this box"],
    unknown: [label ? `Missing ${label}` : "Object of no class", "adds this box with the name that you give"],
    wrong_class: [`${originalLabel} → ${label}`, "changes the class"],
    bad_box: [`Inexact box of ${label}`, "replaces the red box with the green one"],
    duplicate: [`Duplicate ${label}`, "deletes this box"],
    spurious: [`No ${label} here`, "deletes this box"],
  }[kind];
}

const getImageUrl = ({ id }) => getRunUrl(`findings/${id}/image`);

export function renderView() {
  const totalCount = state.review.finding_count;
  if (!totalCount) return renderNotice("The audit has no findings", "It found no likely error in the labels.");
  const decisions = findings.getDecisions();
  const countDecisions = (expected) => [...decisions.values()].filter(({ state }) => state === expected).length;
  const decidedCount = countDecisions("accepted") + countDecisions("rejected");
  const finding = findings.getSelectedFinding();
  const canDecide = finding && findings.canDecide(finding);
  const isEditable = finding && !findings.isRemoval(finding);
  const label = state.draft?.trim() || (finding?.label ?? "");
  // The field starts empty, so that a name typed after Enter is never appended to the next finding's.
  const placeholder = finding && (finding.label || "What is this?");
  const openEditor = () => {
    const onSave = (box, name) => findings.acceptFinding(finding, box, name);
    openBoxEditor({ title: finding.image, src: getImageUrl(finding), size: finding.labels, box: finding.box, name: label, saveText: "Accept", onSave });
  };
  const names = [...state.review.classes, ...[...decisions.values()].flatMap(({ label }) => label ?? [])];
  const accept = () => (label ? findings.acceptFinding(finding, finding.box, label) : focusNameField());
  // Enter in the field needs a typed name, so that typing ahead never accepts the next finding as it is proposed.
  const onSubmit = () => isEditable && state.draft?.trim() && accept();
  const writeAttributes = { id: "write", disabled: state.corrected?.isWriting, onclick: findings.writeDataset };
  return renderReviewLayout({
    decidedCount,
    totalCount,
    nextStep: h("button.link", writeAttributes, "Write the data set"),
    note: renderWriteStatus(countDecisions("accepted")),
    rows: renderRows(finding, decisions),
    title: finding ? renderTitle(finding) : [h("h1", {}, "No finding is selected"), h("p", {}, "Choose one to see its image.")],
    form: renderNameForm(
      { text: state.draft ?? "", isEditable, placeholder, names, onSubmit },
      h("button.primary", { id: "accept", type: "button", disabled: !canDecide, onclick: accept }, "Accept"),
    ),
    buttons: [
      h("button", { id: "reject", disabled: !canDecide, onclick: () => findings.rejectFinding(finding) }, "Reject"),
      h("button", { id: "redraw", disabled: !isEditable, onclick: openEditor }, "Redraw"),
      h("button", { id: "reopen", disabled: !finding || finding.state === "open", onclick: () => findings.reopenFinding(finding) }, "Reopen"),
    ],
    content: renderContent(finding, decidedCount === totalCount),
    keys: KEY_HINTS,
  });
}

function renderWriteStatus(acceptedCount) {
  const { isWriting, directory, decisions } = state.corrected ?? {};
  if (isWriting) return renderSpinner("Writing");
  if (!directory) return null;
  if (decisions !== JSON.stringify(state.review.decisions)) return h("p.hint", { id: "written" }, "Decisions have changed since it was written.");
  return h("p.hint", { id: "written", role: "status" }, `Written with ${formatCount(acceptedCount, "correction")} to `, h("code", {}, directory));
}

function renderRows(selected, decisions) {
  const start = Math.max(0, (selected?.index ?? 0) - findings.FINDINGS_WINDOW);
  return state.findings.slice(start, start + 2 * findings.FINDINGS_WINDOW).map((_, offset) => {
    const finding = findings.getFinding(start + offset, decisions);
    const isSelected = finding.id === selected?.id;
    const row = { key: finding.id, itemState: finding.state, isSelected, cover: [getRunUrl(`findings/${finding.id}/crop`)] };
    const text = { title: describeFinding(finding)[0], summary: `${finding.score.toFixed(2)} · ${finding.image}` };
    return renderRow({ ...row, ...text }, { tabindex: isSelected || (!selected && !offset) ? 0 : -1, onclick: () => selectItem(finding.id) });
  });
}

function renderTitle(finding) {
  const [title, effect] = describeFinding(finding);
  return [h("h1", {}, title), renderBadge(finding), h("p", {}, `Finding ${finding.id}, in ${finding.image}. Accepting it ${effect}.`)];
}

function renderContent(finding, isComplete) {
  if (state.findingsError) return renderError(null, state.findingsError, findings.reloadFindings);
  if (!finding) {
    const button = h("button.primary", { onclick: findings.writeDataset }, "Write the corrected data set");
    return isComplete && renderNotice("Every finding is decided", "A copy of the data set gets the accepted ones.", button);
  }
  const { labels, original_box: originalBox } = finding;
  const annotations = labels.objects.flatMap(({ box, label }, index) => (index === finding.annotation ? [] : { box, label, styleClass: "context" }));
  if (findings.isRemoval(finding)) annotations.push({ box: originalBox, styleClass: "removed.highlighted", label: `delete ${finding.original_label}` });
  else annotations.push({ box: finding.box, styleClass: "proposed.highlighted", label: finding.label || "?" });
  if (finding.kind === "bad_box") annotations.push({ box: originalBox, styleClass: "removed", label: "labelled" });
  const next = findings.getFinding(finding.index + 1);
  const onload = () => findings.getSelectedFinding()?.id === finding.id && findings.setDisplayedFinding(finding.id);
  return h(
    "div.viewer",
    { id: "viewer" },
    renderImage(getImageUrl(finding), labels, annotations, { onload }),
    next && h("img", { src: getImageUrl(next), alt: "", hidden: true }), // prefetches it
  );
}
