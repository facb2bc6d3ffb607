// The page's frame: navigation, the current view, the sign-in form, dialogs and messages.

import { h } from "../dom.js";
import { editToken, signIn } from "../state/http.js";
import { synchronize } from "../state/session.js";
import { closeDialog, state } from "../state/store.js";
import { formatCount, handleSubmit, renderNotice, renderSpinner, renderTextField } from "./components.js";
import * as findings from "./findings.js";
import * as groups from "./groups.js";
import * as learn from "./learn.js";
import * as reference from "./reference.js";
import { renderFailures } from "./review.js";
import * as tryView from "./try.js";

const VIEW_TITLES = { try: "Try", review: "Review", learn: "Learn", api: "API" };

const noReviewView = {
  renderView() {
    const commands = "kindof discover images/ --out groups\nkindof serve --review groups";
    const text = "Group the unknown objects of your images, then name and learn them here. The output of kindof audit opens here too.";
    return renderNotice("No directory is under review", text, h("pre", {}, commands));
  },
};
const auditLearnView = {
  renderView: () => renderNotice("An audit is under review", "Write the corrected data set in Review, and give it to kindof train or kindof learn."),
};

/** Return the module of the current view, or null while its data is missing. */
function findView() {
  const { view, model, review, lesson, openApi } = state;
  if (!model) return null;
  if (view === "try") return tryView;
  if (view === "api") return openApi && reference;
  if (model.audit) return view === "review" ? review && findings : auditLearnView;
  if (model.review) return view === "review" ? review && groups : lesson && learn;
  return noReviewView;
}

export function getKeyBindings() {
  if (state.signIn) return {};
  return state.dialog ? { ...state.dialog.keyBindings, escape: closeDialog } : (findView()?.keyBindings ?? {});
}

export function renderApp() {
  const { view, model, toast } = state;
  const links = Object.entries(VIEW_TITLES).map(([name, title]) => h("a", { href: `#${name}`, "aria-current": name === view ? "page" : null }, title));
  const served = model && [h("b", {}, model.name), h("span", {}, formatCount(model.classes.length, "class", "classes"))];
  const header = h(
    "header.top",
    {},
    h("a.brand", { href: "#try" }, h("img", { src: "page/icon.svg", alt: "" }), "kindof"),
    h("nav", { "aria-label": "Views" }, links),
    h(state.isOffline ? "p.served.offline" : "p.served", { id: "served", title: "The model that is being served" }, served),
  );
  const messages = [
    findView() && state.viewError && h("p.callout.failed", { role: "alert" }, state.viewError),
    renderFailures(),
    toast && h(toast.isError ? "p.toast.failed" : "p.toast", { role: toast.isError ? "alert" : "status" }, toast.text),
  ];
  const main = h(state.isDragging ? "main.dragging" : "main", { key: view, tabindex: -1 }, renderMain());
  return [header, main, renderDialog(state.signIn ? null : state.dialog), h("div.messages", {}, messages)];
}

function renderMain() {
  if (state.signIn) return renderSignIn(state.signIn);
  if (findView()) return findView().renderView();
  if (state.viewError) return renderNotice("This view could not be loaded", state.viewError, h("button", { onclick: synchronize }, "Try again"));
  return h("div.delayed.notice", {}, renderSpinner("Loading"));
}

function renderSignIn({ token, error }) {
  const attributes = { type: "password", "aria-label": "Token", placeholder: "Token", autocomplete: "current-password", autofocus: true, required: true, pattern: "\\s*[!-~]+\\s*" };
  return h(
    "form.notice.card",
    { onsubmit: handleSubmit(signIn) },
    h("img", { src: "page/icon.svg", alt: "" }),
    h("h1", {}, "This server requires a token"),
    h("p", {}, "It is set when the server starts, with ", h("code", {}, "KINDOF_TOKEN"), " or ", h("code", {}, "--token"), "."),
    h("div.row", {}, renderTextField(token, editToken, attributes), h("button.primary", {}, "Sign in")),
    error && h("p.error", { role: "alert" }, error.message),
  );
}

function renderDialog(dialog) {
  const onrender = (element) => element.open !== Boolean(dialog) && (dialog ? element.showModal() : element.close());
  const attributes = { "aria-labelledby": "dialog-title", closedby: "any", tabindex: -1, oncancel: handleSubmit(closeDialog), onrender };
  const heading = dialog && h("div.row.spread", {}, h("h2", { id: "dialog-title" }, dialog.title), h("button", { onclick: closeDialog }, "Close"));
  return h("dialog", attributes, heading, dialog?.render(dialog));
}
