// The review of an audit's findings. A finding's id is its rank, from 1.

import { findFirstOpenId, getRunUrl, postAfterDecisions, selectItem, submitDecision } from "./decisions.js";
import { getJson } from "./http.js";
import { showToast, state, update } from "./store.js";

export const FINDINGS_WINDOW = 50; // listed on each side of the selected one
let isLoading = false;

/** Return the decisions by finding id, including the pending ones. */
export function getDecisions() {
  const decisions = new Map(state.review.decisions.map((decision) => [decision.id, decision]));
  for (const { item, preview } of state.pending) if (preview) decisions.set(item, preview);
  return decisions;
}

/** Return the finding at `index` with its decision applied, if it is loaded. */
export function getFinding(index, decisions = getDecisions()) {
  if (!state.findings[index]) return null;
  const { finding, labels } = state.findings[index];
  const decision = decisions.get(finding.id) ?? { state: "open" };
  const label = decision.label ?? (finding.kind === "unknown" ? "" : finding.label);
  return { ...finding, index, labels, state: decision.state, box: decision.box ?? finding.box, label, proposed: finding };
}

export const getSelectedFinding = () => getFinding(state.findings.findIndex(({ finding }) => finding.id === state.selected));
export const isRemoval = ({ kind }) => kind === "duplicate" || kind === "spurious";
export const setDisplayedFinding = (id) => update({ displayedFindingId: id });
/** A finding can be decided only once its image is displayed. */
export const canDecide = (finding) => state.displayedFindingId === finding.id;

export async function loadFindings() {
  if (!state.review?.decisions || isLoading || state.findingsError) return;
  const { findings, review } = state;
  if (findings.length >= Math.min(review.finding_count, (state.selected ?? 0) + FINDINGS_WINDOW)) return;
  isLoading = true;
  const changes = await getJson(getRunUrl(`findings?offset=${findings.length}`)).then(
    (page) => ({ findings: [...findings, ...page] }),
    (error) => ({ findingsError: error }),
  );
  isLoading = false;
  update(state.findings === findings ? changes : { findings: [] });
}

export const reloadFindings = () => update({ findingsError: null });

export function moveFindingSelection(offset) {
  const next = state.findings[(getSelectedFinding()?.index ?? -offset) + offset];
  if (next) selectItem(next.finding.id);
}

/** Return the next open finding that is loaded, or else the first open one, which may not be loaded yet. */
function findNextOpenId(finding) {
  const decidedIds = new Set([...getDecisions()].flatMap(([id, { state }]) => (state === "open" ? [] : id))).add(finding.id);
  const next = state.findings.slice(finding.index + 1).find(({ finding: { id } }) => !decidedIds.has(id));
  return next?.finding.id ?? findFirstOpenId(decidedIds, state.review.finding_count);
}

function decideFinding(finding, body) {
  const decision = { item: finding.id, title: `finding ${finding.id}`, path: `findings/${finding.id}?expected=${finding.state}` };
  const selected = body.state === "open" ? finding.id : findNextOpenId(finding);
  submitDecision({ ...decision, body, preview: body, draft: state.draft }, { selected, draft: null, dialog: null });
}

/** Accept `finding` with `box` and `label`. Those that equal the audit's are not sent. */
export function acceptFinding(finding, box, label) {
  const { proposed } = finding;
  const isProposedLabel = label === proposed.label && finding.kind !== "unknown";
  decideFinding(finding, { state: "accepted", box: box === proposed.box ? null : box, label: isProposedLabel ? null : label });
}

export const rejectFinding = (finding) => decideFinding(finding, { state: "rejected" });
export const reopenFinding = (finding) => decideFinding(finding, { state: "open" });

export async function writeDataset() {
  if (state.corrected?.isWriting) return;
  update({ corrected: { isWriting: true } });
  try {
    const { directory } = await postAfterDecisions("write");
    update({ corrected: { directory, decisions: JSON.stringify(state.review.decisions) } });
  } catch (error) {
    update({ corrected: null });
    showToast(error.message, true);
  }
}
