// The served model, and the training jobs that replace it.

import { waitForDecisions } from "./decisions.js";
import { createQueue, getJson, postJson } from "./http.js";
import { reuseIfEqual, showToast, state, update } from "./store.js";

const enqueue = createQueue();

export const isLessonRunning = () => state.lesson?.progress.state === "running";

async function loadModel() {
  const model = reuseIfEqual(state.model, await getJson("model"));
  // A restarted server can have another kind of review.
  const isSameKind = model.review === state.model?.review && model.audit === state.model?.audit;
  update(isSameKind ? { model } : { model, review: null, lesson: null, openApi: null });
}

async function receiveLesson(lesson) {
  if (lesson.models.find(({ served }) => served).name !== state.model.name) await loadModel();
  // Only a restarted server forgets a job.
  const isIdle = lesson.progress.state === "idle" && !lesson.progress.stopped;
  update({ lesson: reuseIfEqual(state.lesson, lesson), isLessonInterrupted: isIdle && (isLessonRunning() || state.isLessonInterrupted) });
}

export const refreshModel = () => enqueue(loadModel);
export const refreshLesson = () => enqueue(async () => receiveLesson(await getJson("learn")));

async function sendCommand(command, path, content) {
  if (state.lessonCommand) return;
  update({ lessonCommand: command });
  await waitForDecisions();
  await enqueue(async () => receiveLesson(await postJson(path, content))).catch((error) => showToast(error.message, true));
  update({ lessonCommand: null });
}

export const startLesson = () => sendCommand({ type: "start" }, "learn");
export const startLessonWithoutLossLimit = () => sendCommand({ type: "start" }, "learn?max_loss=100");
export const stopLesson = () => sendCommand({ type: "stop" }, "learn/stop");
export const switchModel = (number) => sendCommand({ type: "switch", number }, "learn/serve", { number });
