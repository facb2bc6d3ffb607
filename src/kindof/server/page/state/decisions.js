// The decisions of both kinds of review. A decision names its item when it is made, takes effect on the page at
// once, and is saved in order. A response never moves the selection or edits the name field.

import { createQueue, getJson, postJson } from "./http.js";
import { reuseIfEqual, showToast, state, update } from "./store.js";

const enqueue = createQueue();

const getRootUrl = () => (state.model.audit ? "audit" : "review");
export const getRunUrl = (path) => `${getRootUrl()}/${state.review.run}/${path}`;

export const selectItem = (selected, draft = null) => update({ selected, draft, cropPageCount: 1 });
export const editDraft = (draft) => update({ draft });
export const removeFailure = (failure) => update({ failures: state.failures.filter((other) => other !== failure) });
export const waitForDecisions = () => enqueue(() => {});

/** Return the lowest finding id from 1 to `findingCount` that is not in the set `decidedIds`, or null. */
export function findFirstOpenId(decidedIds, findingCount) {
  let id = 1;
  while (decidedIds.has(id)) id++;
  return id <= findingCount ? id : null;
}

function findFirstOpenItem({ groups, decisions, finding_count: findingCount }) {
  if (groups) return groups.find((group) => group.state === "open")?.parts[0] ?? null;
  return findFirstOpenId(new Set(decisions.map(({ id }) => id)), findingCount);
}

async function loadReview() {
  const review = await getJson(getRootUrl());
  if (review.run === state.review?.run) return update({ review: reuseIfEqual(state.review, review) });
  const isRewritten = Boolean(state.review);
  if (isRewritten) showToast("The directory under review has been rewritten, so its items are new.");
  const selected = isRewritten ? null : findFirstOpenItem(review);
  update({ review, selected, draft: null, dialog: null, crops: null, requestedCropsKey: null, findings: [], displayedFindingId: null, corrected: null });
}

export const refreshReview = () => enqueue(loadReview);

/**
 * Display `decision` as pending, and save it. Its fields:
 * - `item`, `title`: the number and the name of its group or finding.
 * - `path`, `body`: the request.
 * - `preview`: the fields that the item is displayed with meanwhile.
 * - `draft`: the typed name, which a failure gives back.
 * - `onSaved(previousReview)`: called with the state before the response.
 * - `prerequisite`: a decision without which this one is skipped.
 * `changes` are applied to the state together with it.
 */
export function submitDecision(decision, changes = {}) {
  const url = getRunUrl(decision.path);
  const run = state.review.run;
  const getOthers = () => state.pending.filter((other) => other !== decision);
  update({ pending: [...state.pending, decision], ...changes });
  enqueue(async () => {
    if (state.failures.some((failure) => failure.decision === decision.prerequisite)) return update({ pending: getOthers() });
    try {
      const review = await postJson(url, decision.body);
      decision.onSaved?.(state.review);
      update({ review, pending: getOthers(), failures: state.failures.filter((failure) => !isRetriedBy(failure.decision, decision)) });
    } catch (error) {
      await loadReview().catch(() => {}); // the failure below reports a lost connection
      update({ pending: getOthers(), failures: [...state.failures, { decision, run, message: error.message }] });
    }
  });
}

const isRetriedBy = (failed, saved) => failed.item === saved.item && failed.preview?.state && saved.preview?.state;

export const canUndo = () => (state.pending.length ? state.pending.at(-1).path !== "undo" : Boolean(state.review.undo));

/** Revert this page's latest decision, and select its item. */
export function undoDecision() {
  if (!canUndo()) return;
  const prerequisite = state.pending.at(-1);
  const item = prerequisite?.item ?? state.review.undo_item;
  const onSaved = ({ undo }) => showToast(`Undone: ${undo}`);
  submitDecision({ item, title: "the undo", path: "undo", prerequisite, onSaved }, { selected: item, draft: null });
}

/** Save the decisions, and then return the response to a POST of `path`. */
export function postAfterDecisions(path) {
  const url = getRunUrl(path);
  return enqueue(() => postJson(url));
}
