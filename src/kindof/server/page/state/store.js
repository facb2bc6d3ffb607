// The page's state. It is immutable: `update` replaces it, and then notifies the subscribers synchronously.

const TOAST_DURATION_MS = 6000;
const subscribers = [];

export let state = Object.freeze({
  // The session
  view: "try",
  viewError: null, // why the view's data could not be loaded
  isOffline: false,
  signIn: null, // { token, error } while the server requires a token
  toast: null, // { text, isError }
  dialog: null, // { title, render, keyBindings } and the fields that `render` reads
  model: null, // GET /model
  openApi: null, // GET /openapi.json
  // Try
  images: [], // { id, name, content, preview, error, results }
  imageId: null,
  detectionKey: null,
  threshold: null, // null selects the model's default thresholds
  prompts: { revision: 0, texts: [], examples: [] },
  promptDraft: "",
  isDragging: false,
  // Review
  review: null, // GET /review or GET /audit
  pending: [], // decisions that are displayed, but not yet saved
  failures: [], // decisions that were not saved
  selected: null, // a group's number or a finding's id
  draft: null, // the name field's text, once it is edited
  crops: null, // { groupKey, items, error } of the selected group
  requestedCropsKey: null,
  cropPageCount: 1,
  findings: [], // the pages of GET /audit/{run}/findings that are loaded
  findingsError: null,
  displayedFindingId: null, // the finding whose image has loaded
  corrected: null, // { directory, decisions } of the last written data set
  // Learn
  lesson: null, // GET /learn
  lessonCommand: null, // the command that awaits its response
  isLessonInterrupted: false,
});

export const subscribe = (subscriber) => subscribers.push(subscriber);

export function update(changes) {
  if (Object.entries(changes).every(([name, value]) => state[name] === value)) return;
  state = Object.freeze({ ...state, ...changes });
  for (const subscriber of subscribers) subscriber();
}

/** Return `current` if `received` equals it, so that an unchanged response causes no render. */
export const reuseIfEqual = (current, received) => (JSON.stringify(current) === JSON.stringify(received) ? current : received);

export function showToast(text, isError = false) {
  const toast = { text, isError };
  update({ toast });
  setTimeout(() => state.toast === toast && update({ toast: null }), TOAST_DURATION_MS);
}

export const openDialog = (dialog) => update({ dialog });
export const editDialog = (changes) => update({ dialog: { ...state.dialog, ...changes } });
export const closeDialog = () => update({ dialog: null });
