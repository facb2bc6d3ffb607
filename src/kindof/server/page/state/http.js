// HTTP requests. An error response is thrown as an Error with its status and its `detail` message.

import { state, update } from "./store.js";

// The server undoes only this client's decisions. A window's name outlives a reload, and needs no storage.
if (!/^kindof-[\d-]+$/.test(window.name)) window.name = `kindof-${crypto.getRandomValues(new Uint32Array(2)).join("-")}`;
const signInWaiters = [];

async function fetchResponse(path, { headers, ...options }) {
  headers = { "Kindof-Client": window.name, ...headers };
  const response = await fetch(path, { headers, ...options }).catch(() => null);
  update({ isOffline: !response });
  if (!response) throw new Error("The server cannot be reached. Is kindof serve still running?");
  return response;
}

async function checkResponse(response) {
  if (response.ok) return response;
  const { detail = `the server returned status ${response.status}` } = await response.json().catch(() => ({}));
  const message = detail.replace(/^image: /, "").replace(/^[a-z]+ /, (word) => word[0].toUpperCase() + word.slice(1));
  throw Object.assign(new Error(`${message}.`), { status: response.status });
}

/** Send a request. If it needs a token, show the sign-in form, and send it again afterwards. */
export async function sendRequest(path, options = {}) {
  const response = await fetchResponse(path, options);
  if (response.status !== 401) return checkResponse(response);
  update({ signIn: state.signIn ?? { token: "", error: null } });
  await new Promise((resolve) => signInWaiters.push(resolve));
  return sendRequest(path, options);
}

export const getJson = async (path) => (await sendRequest(path)).json();

export async function postJson(path, content = {}) {
  const headers = { "Content-Type": "application/json" };
  return (await sendRequest(path, { method: "POST", headers, body: JSON.stringify(content) })).json();
}

export const editToken = (token) => update({ signIn: { ...state.signIn, token } });

export async function signIn() {
  const headers = { Authorization: `Bearer ${state.signIn.token.trim()}` };
  try {
    await checkResponse(await fetchResponse("sign-in", { method: "POST", headers }));
  } catch (error) {
    return update({ signIn: { ...state.signIn, error } });
  }
  update({ signIn: null });
  for (const resolve of signInWaiters.splice(0)) resolve();
}

/** Return `enqueue(task)`, which runs tasks one at a time, so that an old response never replaces a newer one. */
export function createQueue() {
  let tail = Promise.resolve();
  return (task) => {
    const result = tail.then(task);
    tail = result.catch(() => {});
    return result;
  };
}
