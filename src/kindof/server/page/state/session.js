// Navigation, and polling for what other pages and training jobs have changed.

import { refreshReview } from "./decisions.js";
import { getJson } from "./http.js";
import { isLessonRunning, refreshLesson, refreshModel } from "./models.js";
import { state, update } from "./store.js";

const VIEWS = ["try", "review", "learn", "api"];
const POLL_INTERVAL_MS = 2000;
const LESSON_POLL_INTERVAL_MS = 500;

export function navigate() {
  const view = location.hash.slice(1);
  update({ view: VIEWS.includes(view) ? view : "try", viewError: null, dialog: null });
  synchronize();
}

export async function synchronize() {
  try {
    await refreshModel();
    const { view, model } = state;
    if (view === "review" && (model.review || model.audit)) await refreshReview();
    if (model.review && (view === "learn" || isLessonRunning())) await refreshLesson();
    if (view === "api" && !state.openApi) update({ openApi: await getJson("openapi.json") });
    update({ viewError: null });
  } catch (error) {
    update({ viewError: error.message });
  }
}

export async function startPolling() {
  document.addEventListener("visibilitychange", () => document.hidden || synchronize());
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, isLessonRunning() ? LESSON_POLL_INTERVAL_MS : POLL_INTERVAL_MS));
    if (!document.hidden) await synchronize();
  }
}
