// The review of discovered groups.

import { getRunUrl, selectItem, submitDecision } from "./decisions.js";
import { getJson } from "./http.js";
import { state, update } from "./store.js";

/** Return the groups with the pending decisions applied. */
export function getGroups() {
  const getPreviews = (group) => state.pending.filter(({ item }) => group.parts.includes(item)).map(({ preview }) => preview);
  return state.review.groups.map((group) => Object.assign({ ...group }, ...getPreviews(group)));
}

export const getSelectedGroup = () => getGroups().find(({ parts }) => parts.includes(state.selected));
export const formatNumbers = ({ parts }) => `${parts.length > 1 ? "groups" : "group"} ${parts.join(", ")}`;
export const getNameText = (group) => state.draft ?? (group?.state === "named" ? group.name : "");

const getGroupKey = (group) => `${state.review.run} ${group.parts}`;

/** Return `{ items, error }` of `group` with the pending decisions applied, or null while they load. */
export function getCrops(group) {
  if (state.crops?.groupKey !== getGroupKey(group)) return null;
  return { ...state.crops, items: state.pending.reduce(applyToCrops, state.crops.items) };
}

const applyToCrops = (items, { cropPreview }) => (cropPreview ? items.map((crop) => (crop.id === cropPreview.id ? { ...crop, ...cropPreview } : crop)) : items);

export async function loadCrops() {
  const group = state.review?.groups && getSelectedGroup();
  if (!group) return;
  const groupKey = getGroupKey(group);
  const key = `${groupKey} ${group.digest}`;
  if (key === state.requestedCropsKey) return;
  update({ requestedCropsKey: key });
  const crops = await getJson(getRunUrl(`groups/${group.parts[0]}`)).then(
    (items) => ({ items }),
    (error) => ({ items: [], error }),
  );
  if (key === state.requestedCropsKey) update({ crops: { groupKey, ...crops } });
}

export const reloadCrops = () => update({ crops: null, requestedCropsKey: null });
export const showMoreCrops = () => update({ cropPageCount: state.cropPageCount + 1 });

export function moveGroupSelection(offset) {
  const groups = getGroups();
  const index = groups.findIndex(({ parts }) => parts.includes(state.selected));
  const next = index < 0 ? groups.at(Math.min(offset, 0)) : groups[index + offset];
  if (next) selectItem(next.parts[0]);
}

/** Submit `action` on `group`. The server rejects it if the group no longer has the name that is displayed. */
function decideGroup(group, action, { target, ...fields }, selected) {
  const getName = ({ state, name }) => (state === "open" ? "" : name);
  const query = new URLSearchParams({ expected: getName(group), ...(target && { expected_into: getName(target) }) });
  const decision = { item: group.parts[0], title: formatNumbers(group), path: `groups/${group.parts[0]}/${action}?${query}`, ...fields };
  submitDecision(decision, { selected, draft: null, dialog: null, cropPageCount: 1 });
}

function findNextOpenNumber(group) {
  const numbers = getGroups().flatMap((other) => (other.state === "open" && other.parts[0] !== group.parts[0] ? other.parts[0] : []));
  return numbers.find((number) => number > group.parts[0]) ?? numbers[0] ?? null;
}

export function nameGroup(group) {
  const name = getNameText(group).trim();
  if (name) decideGroup(group, "name", { body: { name }, draft: name, preview: { state: "named", name } }, findNextOpenNumber(group));
}

/** A group can be dismissed only once its crops are displayed. */
export const canDismiss = (group) => group.state !== "dismissed" && getCrops(group)?.items.length > 0;
export const dismissGroup = (group) => decideGroup(group, "dismiss", { preview: { state: "dismissed", name: "dismiss" } }, findNextOpenNumber(group));
export const reopenGroup = (group) => decideGroup(group, "reopen", { preview: { state: "open" } }, state.selected);
export const mergeGroups = (group, target) => decideGroup(group, "merge", { target, body: { into: target.parts[0] } }, state.selected);

function decideCrop(group, path, body, cropPreview) {
  const onSaved = () => state.crops && update({ crops: { ...state.crops, items: applyToCrops(state.crops.items, { cropPreview }) } });
  submitDecision({ item: group.parts[0], title: `crop ${cropPreview.id}`, path, body, cropPreview, onSaved }, { dialog: null });
}

export const selectCrop = (group, { id }, ticked) => decideCrop(group, "tick", { crops: [id], ticked }, { id, ticked });
// The box has no preview, because the crop's image is rendered from the saved box.
export const redrawCrop = (group, { id }, box) => decideCrop(group, `crops/${id}/box`, { box }, { id });
