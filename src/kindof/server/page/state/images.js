// The images of the Try view, the prompts, and the predictions. A prediction is stored under the model that the
// server says made it, and under its prompts.

import { createQueue, sendRequest } from "./http.js";
import { refreshModel } from "./models.js";
import { showToast, state, update } from "./store.js";

export const MIN_THRESHOLD = 0.01;
const MAX_IMAGES = 200;
const enqueueRead = createQueue();
let nextImageId = 1;
let isProcessing = false;

export const getCurrentImage = () => state.images.find(({ id }) => id === state.imageId);
export const getDetectionKey = ({ box, known, label }) => JSON.stringify([box, known, label]);

// An image is predicted at the default thresholds and, once the slider has moved, at `MIN_THRESHOLD`.
const getResultKey = (mode, modelId = state.model.id, { revision } = state.prompts) => `${modelId} ${revision} ${mode}`;
const getModes = () => (state.threshold === null ? ["default"] : ["default", "ranked"]);

/** Return `{ detections, size, error, isLoading }` of `image` for the served model, the prompts and the threshold. */
export function getPrediction(image) {
  const results = getModes().map((mode) => image.results[getResultKey(mode)]);
  // The slider adds to the default boxes, because with a threshold a strict model omits its fallback unknowns.
  const entries = results.toReversed().flatMap((result) => result?.detections?.map((item) => [getDetectionKey(item), item]) ?? []);
  const detections = [...new Map(entries).values()].filter(({ score }) => score >= (state.threshold ?? 0));
  const error = results.find((result) => result?.error)?.error;
  const size = results[0]?.detections ? results[0] : image.preview;
  return { detections: detections.sort((a, b) => b.score - a.score), size, error, isLoading: !error && results.includes(undefined) };
}

function editImage(id, getChanges) {
  update({ images: state.images.map((image) => (image.id === id ? { ...image, ...getChanges(image) } : image)) });
}

/** Return a copy of `file`, which stays readable if the file is moved, or an Error. */
async function copyFile(file) {
  const { megabytes } = state.model.limits;
  const createError = (message, status) => Object.assign(new Error(message), { status });
  if (file.size > megabytes * 1e6) return createError(`The file exceeds the limit of ${megabytes} MB.`, 413);
  return file.arrayBuffer().then(
    (buffer) => new Blob([buffer]),
    () => createError("The file cannot be read. If it was moved or changed, add it again.", 400),
  );
}

export function addImages(files) {
  if (!files.length || !state.model) return;
  const added = files.slice(0, MAX_IMAGES - state.images.length).map((file) => ({
    id: nextImageId++,
    name: file.name,
    content: enqueueRead(() => copyFile(file)),
    results: {},
  }));
  if (added.length < files.length) showToast(`The page holds up to ${MAX_IMAGES} images. Use kindof predict for more.`, true);
  if (added.length) update({ images: [...state.images, ...added], imageId: added[0].id, detectionKey: null });
  location.hash = "try";
}

/** Append the images under the directory `entry` to `files`, in order of name. Stops beyond `MAX_IMAGES`. */
async function collectImages(entry, files) {
  const reader = entry.createReader();
  const children = [];
  for (let batch; (batch = await new Promise((...callbacks) => reader.readEntries(...callbacks))).length; ) children.push(...batch);
  for (const child of children.sort((a, b) => a.name.localeCompare(b.name, undefined, { numeric: true }))) {
    if (child.name.startsWith(".") || files.length > MAX_IMAGES) continue;
    if (child.isDirectory) await collectImages(child, files);
    else if (state.model.image_suffixes.some((suffix) => child.name.toLowerCase().endsWith(suffix))) {
      files.push(await new Promise((...callbacks) => child.file(...callbacks)));
    }
  }
}

export async function addDroppedItems(items) {
  // The items are readable only until the first `await`.
  const dropped = items.filter(({ kind }) => kind === "file").map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  const files = [];
  for (const [entry, file] of dropped) {
    if (entry?.isDirectory) await collectImages(entry, files).catch(() => showToast(`Some files in ${entry.name} cannot be read.`, true));
    else files.push(file);
  }
  if (dropped.length && !files.length) showToast("The dropped directory has no readable image.", true);
  addImages(files);
}

export function removeImage({ id, preview }) {
  const index = state.images.findIndex((image) => image.id === id);
  const images = state.images.toSpliced(index, 1);
  update({ images, imageId: (images[index] ?? images.at(-1))?.id ?? null, detectionKey: null });
  if (preview) URL.revokeObjectURL(preview.url);
}

export function moveImageSelection(offset) {
  const next = state.images[state.images.indexOf(getCurrentImage()) + offset];
  if (next) selectImage(next);
}

export const selectImage = ({ id }) => update({ imageId: id, detectionKey: null });
export const toggleDetection = (key) => update({ detectionKey: key === state.detectionKey ? null : key });
export const setThreshold = (threshold) => update({ threshold });
export const setDragging = (isDragging) => update({ isDragging });
export const retryImage = ({ id }) => editImage(id, () => ({ error: null, results: {} }));

export const editPromptDraft = (promptDraft) => update({ promptDraft });

function editPrompts(changes, otherChanges) {
  update({ prompts: { ...state.prompts, ...changes, revision: state.prompts.revision + 1 }, ...otherChanges });
}

export function addTextPrompts() {
  const added = state.promptDraft.split(/[,;，、]/).flatMap((text) => text.trim() || []);
  if (added.length) editPrompts({ texts: [...new Set([...state.prompts.texts, ...added])] }, { promptDraft: "" });
}

/** Add the example `box`, in pixels of `size`, on the preview of `image`. */
export function addExample({ preview }, size, box, name) {
  const previewBox = box.map((value, index) => (index % 2 ? (value / size.height) * preview.height : (value / size.width) * preview.width));
  const example = { ...preview, url: URL.createObjectURL(preview.blob), box: previewBox, name };
  editPrompts({ examples: [...state.prompts.examples, example] }, { dialog: null });
}

export const removeTextPrompt = (text) => editPrompts({ texts: state.prompts.texts.filter((other) => other !== text) });

export function removeExample(example) {
  editPrompts({ examples: state.prompts.examples.filter((other) => other !== example) });
  URL.revokeObjectURL(example.url);
}

async function uploadImage(path, image, { texts, examples } = { texts: [], examples: [] }) {
  const content = await image.content;
  if (content instanceof Error) throw content;
  const body = new FormData();
  body.append("image", content, image.name);
  if (texts.length) body.append("text", texts.join(","));
  for (const { blob, name, box } of examples) {
    body.append("example", blob);
    body.append("example_name", name);
    body.append("example_box", box.join(","));
  }
  return sendRequest(path, { method: "POST", body });
}

/** The server decodes every preview, so that it has the orientation of the boxes. */
async function loadPreview(image) {
  try {
    const blob = await (await uploadImage("preview", image)).blob();
    const bitmap = await createImageBitmap(blob);
    const { width, height } = bitmap;
    bitmap.close();
    editImage(image.id, () => ({ preview: { blob, url: URL.createObjectURL(blob), width, height } }));
  } catch (error) {
    editImage(image.id, () => ({ error }));
  }
}

async function loadPrediction(image, mode) {
  const { prompts, model } = state;
  let modelId = model.id;
  let result;
  try {
    const path = `predict?profiles=true${mode === "ranked" ? `&threshold=${MIN_THRESHOLD}` : ""}`;
    const response = await uploadImage(path, image, model.prompts ? prompts : undefined);
    result = await response.json();
    if (response.headers.get("Kindof-Model") !== state.model.id) await refreshModel();
    modelId = response.headers.get("Kindof-Model");
  } catch (error) {
    result = { error };
  }
  editImage(image.id, ({ results }) => {
    const entries = [...Object.entries(results), [getResultKey(mode, modelId, prompts), result]];
    return { results: Object.fromEntries(entries.filter(([key]) => key.startsWith(getResultKey("")))) };
  });
}

/** Return the most urgent request: the current image, then the next one, then the other thumbnails. */
function findNextRequest() {
  const index = state.images.indexOf(getCurrentImage());
  for (const image of state.images.slice(index, index + 2).filter(({ error }) => !error)) {
    if (!image.preview) return () => loadPreview(image);
    const mode = getModes().find((mode) => !image.results[getResultKey(mode)]);
    if (mode) return () => loadPrediction(image, mode);
  }
  const image = state.images.find(({ preview, error }) => !preview && !error);
  return image && (() => loadPreview(image));
}

/** Send one request at a time, so that many files do not fill the server's queue. */
export async function processImages() {
  if (isProcessing) return;
  isProcessing = true;
  for (let request; state.view === "try" && (request = findNextRequest()); ) await request();
  isProcessing = false;
}
