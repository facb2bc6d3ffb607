// The page has one state, in `state/store.js`. Only modules in `state/` update it, and `views/` are functions of it.

import { render } from "./dom.js";
import { listenForInput } from "./input.js";
import { loadFindings } from "./state/findings.js";
import { loadCrops } from "./state/groups.js";
import { processImages } from "./state/images.js";
import { navigate, startPolling } from "./state/session.js";
import { subscribe } from "./state/store.js";
import { getKeyBindings, renderApp } from "./views/app.js";

subscribe(() => render(document.getElementById("app"), renderApp()));
// Each of these requests what the state lacks.
for (const load of [processImages, loadCrops, loadFindings]) subscribe(() => queueMicrotask(load));
listenForInput(getKeyBindings);
addEventListener("hashchange", navigate);
navigate();
startPolling();
