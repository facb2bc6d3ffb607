// The Learn view: the classes to learn, the training job's progress, its report and the model list.

import { h } from "../dom.js";
import * as models from "../state/models.js";
import { state } from "../state/store.js";
import { formatCount, renderHeading, renderNotice, renderSpinner } from "./components.js";
import { annotateDetection, renderImage } from "./image.js";

const EFFECT_LABELS = { new: "new class", improved: "more examples", dismissed: "not to report" };
const CHECK_SOURCES = { memory: "the exemplars that the model stores, so read it as a change, and not as accuracy", replay: "the replay data", check: "the check data" };
const MAX_CHECK_ROWS = 5;
const MIN_LISTED_LOSS = 0.05; // rounds to 0.1

const getDisplayName = ({ name, effect }) => (effect === "dismissed" ? "dismissed objects" : name);
const isInPlan = (entry, plan) => plan.some(({ name, digest }) => name === entry.name && digest === entry.digest);
const isSamePlan = (a, b) => a.length === b.length && a.every((entry) => isInPlan(entry, b));
const renderCard = (id, ...children) => h("div.card.padded", { id, tabindex: -1 }, children);

export function renderView() {
  const { plan, progress, models: versions, report } = state.lesson;
  const emptyNotice = ["Nothing to learn yet", "Name or dismiss at least one group, and come back.", h("a.button.primary", { href: "#review" }, "Review groups")];
  const hasJob = plan.length > 0 || progress.state === "running";
  if (!hasJob && versions.length === 1) return renderNotice(...emptyNotice);
  return h(
    "div.column",
    {},
    renderCard("job", hasJob ? renderJob(state.lesson) : renderHeading(...emptyNotice)),
    report && renderCard("report", renderReport(report, versions.find(({ served }) => served))),
    report?.checks.length > 0 && renderCard("checks", report.checks.map(renderCheck)),
    versions.length > 1 && renderCard("models", renderModelList(versions)),
    report && renderCard("examples", renderHeading("Before and after", "Only the boxes on reviewed objects are drawn."), report.examples.map((example) => renderComparison(example, report.run))),
  );
}

function renderJob({ plan, progress, models: [original], report }) {
  const isRunning = progress.state === "running";
  const jobPlan = isRunning ? progress.plan : (report?.plan ?? []);
  const waiting = plan.filter((entry) => !isInPlan(entry, jobPlan));
  const included = isRunning ? jobPlan : plan.filter((entry) => isInPlan(entry, jobPlan));
  const disabled = Boolean(state.lessonCommand) || state.isOffline;
  // The keys make these two elements, so that Stop does not inherit the focus from Learn.
  const button = isRunning
    ? h("button", { key: "stop", disabled, onclick: models.stopLesson }, "Stop")
    : h(waiting.length ? "button.primary" : "button", { key: "start", disabled, onclick: models.startLesson }, report ? "Learn again" : "Learn");
  const heading = isRunning
    ? state.isOffline
      ? ["Connection lost", "If the server has stopped, so has this job. The decisions are saved."]
      : ["Learning", "The server keeps handling requests, and you can leave this page."]
    : ["Update the model", `A new model is made from ${original.name} and these decisions. ${original.name} stays as it is.`];
  return [
    renderHeading(...heading, button),
    renderPlan("included", isRunning ? "Being learned" : "Learned", included),
    renderPlan("waiting", included.length ? "Waiting for the next job" : null, waiting),
    state.lessonCommand?.type === "start" && renderSpinner("Starting"),
    isRunning && !state.isOffline && renderStages(progress),
    !isRunning && renderOutcome(progress, plan, disabled),
  ];
}

function renderPlan(id, title, entries) {
  const renderEntry = (entry) =>
    h(`li.${entry.effect}`, {}, h("b", {}, getDisplayName(entry)), h("small", {}, `${EFFECT_LABELS[entry.effect]} · ${formatCount(entry.boxes, "box", "boxes")}`));
  return entries.length > 0 && h("div.plan", { id }, title && h("h2.hint", {}, title), h("ul.classes", {}, entries.map(renderEntry)));
}

function renderOutcome({ state: jobState, stopped, problem, checks, plan: jobPlan }, plan, disabled) {
  const renderMessage = (text) => h("p.callout", { role: "status" }, text);
  if (state.isLessonInterrupted) return renderMessage("The server stopped during the job. The decisions are saved, so it can be started again.");
  if (stopped && jobState === "done") return renderMessage("The new model was already written when the job was stopped, so it was kept.");
  if (stopped && jobState === "idle") return renderMessage("The job was stopped, and the model is unchanged.");
  if (jobState !== "failed") return null;
  if (!checks.length) return h("p.callout.failed", { role: "alert" }, h("b", {}, "Training failed, and the model is unchanged: "), `${problem}.`);
  // The displayed losses are those of `jobPlan`, so they can be accepted only for the same decisions.
  const canAcceptLoss = !state.pending.length && isSamePlan(plan, jobPlan);
  const advice = canAcceptLoss ? "Deselect crops that show them, or accept the loss." : "The decisions have changed since, so learn again for a new check.";
  const message = h("p", {}, h("b", {}, "The new model was not kept, because old classes lost too much. "), advice);
  const button = canAcceptLoss && h("button", { disabled, onclick: models.startLessonWithoutLossLimit }, "Learn anyway");
  return [h("div.callout.failed.row", { role: "alert" }, message, button), checks.map(renderCheck)];
}

function renderStages({ stages, lesson }) {
  const rows = stages.map(({ name, done, total }) =>
    h(
      done < total ? "li" : "li.finished",
      { key: name },
      h("span.label", {}, name),
      h("progress", { max: total || 1, value: done, "aria-label": name }),
      h("span.number", {}, done < total ? `${done}/${total}` : "✓"),
    ),
  );
  const activity = lesson ? "Switching to the new model" : rows.length ? "Working" : "Starting";
  return h("ol.stages", { "aria-label": "Progress" }, rows, stages.every(({ done, total }) => done >= total) && h("li", {}, renderSpinner(activity)));
}

/** Render a table of `rows`: `[name, description, before, after]`. */
function renderTable(rows) {
  const head = h("tr", {}, ["", "Before", "After"].map((text) => h("th", { scope: "col" }, text)));
  const renderRow = ([name, description, ...cells]) =>
    h("tr", {}, h("th", { scope: "row" }, name, h("small", {}, description)), cells.map((cell) => h("td", {}, cell)));
  return h("table.changes", {}, h("thead", {}, head), h("tbody", {}, rows.map(renderRow)));
}

function renderReport(report, served) {
  const renderCounts = (counts, total) => counts.map((count) => [h("b", {}, count), ` of ${total}`]);
  const rows = report.changes.map((change) => [
    getDisplayName(change),
    change.effect === "dismissed" ? "still reported" : "found by this name",
    ...renderCounts([change.before, change.after], change.boxes),
  ]);
  if (report.others) rows.push(["other known objects", "still found", ...renderCounts([report.others, report.others_kept], report.others)]);
  const text = `Counted on ${formatCount(report.photographs, "image")} that it learned from, so expect fewer on new ones.`;
  return [
    renderHeading(`What ${served.name} changed`, text, h("a.button.primary", { href: "#try" }, "Try it")),
    report.warnings.map((warning) => h("p.callout", {}, warning)),
    renderTable(rows),
  ];
}

/** Render the old classes' mean AP, and the classes that lost the most. */
function renderCheck({ source, classes }) {
  const oldClasses = classes.filter(({ is_new: isNew }) => !isNew);
  if (!oldClasses.length) return null;
  const getLoss = ({ before, after }) => before - after;
  const getMean = (key) => oldClasses.reduce((sum, entry) => sum + entry[key], 0) / oldClasses.length;
  const renderScores = (...scores) => scores.map((score) => h("b", {}, score.toFixed(1)));
  const losers = oldClasses.filter((entry) => getLoss(entry) >= MIN_LISTED_LOSS).sort((a, b) => getLoss(b) - getLoss(a));
  const rows = losers
    .slice(0, MAX_CHECK_ROWS)
    .map((entry) => [entry.name, `lost ${getLoss(entry).toFixed(1)} · ${formatCount(entry.object_count, "object")}`, ...renderScores(entry.before, entry.after)]);
  const meanRow = ["old classes", `mean of ${oldClasses.length}`, ...renderScores(getMean("before"), getMean("after"))];
  return [renderHeading("Check of the old classes", `AP at IoU 0.5 on ${CHECK_SOURCES[source]}.`), renderTable([meanRow, ...rows])];
}

function renderComparison({ photograph, before, after }, run) {
  const renderFigure = (caption, result) => {
    const annotations = result.detections.map((detection) => annotateDetection(detection));
    return h("figure", {}, h("figcaption", {}, caption), h("div.viewer", {}, renderImage(`review/${run}/photographs/${photograph}`, result, annotations)));
  };
  return h("div.pair", {}, renderFigure("Before", before), renderFigure("After", after));
}

function renderModelList(versions) {
  const servedNumber = versions.find(({ served }) => served).number;
  const rows = versions.toReversed().map(({ number, name, folder: directory, served }) => {
    const button = h("button", { disabled: Boolean(state.lessonCommand), onclick: () => models.switchModel(number) }, number < servedNumber ? "Go back" : "Serve");
    const action = served ? h("span.badge.named", {}, "serving") : number === state.lessonCommand?.number ? renderSpinner("Loading") : button;
    const description = number ? h("code", {}, directory) : "the model that the server was started with";
    return h("li.row.spread", { key: number }, h("div", {}, h("b", {}, name), h("small", {}, description)), action);
  });
  return [renderHeading("Models", "Each learned model is a directory, which any command accepts as --model."), h("ul.model-list", {}, rows)];
}
