// The UI state, refreshed by polling. A browser allows only six connections to a
// server, so a stream for each tab would starve the rest.

import { sendRequest } from "./api.js";
import { sleep, showMessage } from "./dom.js";

const VIEWS_POLL_MS = 150;
const DATASET_POLL_MS = 1000;
/** On a slow link, two round trips are added to this. */
const MAX_STATUS_AGE_MS = 2500;
const MAX_ROUND_TRIP_MS = 4000;
const ROUND_TRIP_SAMPLE_COUNT = 5;
export const REQUEST_TIMEOUT_MS = 15000;

export const state = {
  /** "connecting", "connected", "unresponsive" or "unauthorized". */
  connection: "connecting",
  server: { views: [], model: {}, collecting: false },
  /** The selected view's dataset. */
  dataset: null,
  tab: "live",
};

const listeners = [];
const lastStatus = { requestTime: 0, responseTime: 0, roundTripsMs: [0] };
let datasetRequestTime = 0;

export const subscribe = (listener, isFirst = false) => (isFirst ? listeners.unshift(listener) : listeners.push(listener));

/** Whether a polled response that arrived at `responseTime`, from `performance.now`, is overdue for its successor. */
export const isOutdated = (responseTime) => performance.now() - responseTime > MAX_STATUS_AGE_MS + 2 * Math.max(...lastStatus.roundTripsMs);

export function notifyListeners() {
  // Timers are suspended in a hidden tab, so the status age is checked on every render.
  if (state.connection === "connected" && isOutdated(lastStatus.responseTime)) state.connection = "unresponsive";
  for (const listener of listeners) listener();
}

/** Selections persist across a reload. */
export const getSelection = (key) => sessionStorage.getItem(key);

export function setSelection(key, value) {
  sessionStorage.setItem(key, value);
  if (key === "view") refreshDataset();
  notifyListeners();
}

export const getSelectedView = () => state.server.views.find(({ name }) => name === getSelection("view")) ?? state.server.views[0];
export const getSelectedModel = () => (getSelectedView() ?? state.server).model;
export const isCollecting = () => (getSelectedView() ?? state.server).collecting;
export const isLive = (view) => state.connection === "connected" && view?.camera.state === "live";

/** The current name of the class that was called `className` at the dataset's `revision`. */
export const resolveClassName = (className, revision) =>
  (state.dataset?.renames ?? []).reduce((name, rename) => (rename.revision > revision && rename.old_name === name ? rename.new_name : name), className);

/** `sendRequest` for the selected view. */
export const sendViewRequest = (method, path, query, options) => sendRequest(method, path, { view: getSelectedView()?.name, ...query }, options);

export async function refreshViews() {
  const requestTime = performance.now();
  try {
    const server = await sendRequest("GET", "views", {}, { timeoutMs: REQUEST_TIMEOUT_MS, priority: "high" });
    const responseTime = performance.now();
    // The response to a later request arrived first, or this one is too old to show.
    if (requestTime < lastStatus.requestTime || responseTime - requestTime > 2 * MAX_ROUND_TRIP_MS) return;
    const roundTripsMs = [...lastStatus.roundTripsMs, Math.min(responseTime - requestTime, MAX_ROUND_TRIP_MS)].slice(-ROUND_TRIP_SAMPLE_COUNT);
    Object.assign(lastStatus, { requestTime, responseTime, roundTripsMs });
    Object.assign(state, { server, connection: "connected" });
  } catch (error) {
    state.connection = error.status === 401 ? "unauthorized" : "unresponsive";
  }
  notifyListeners();
}

function setDataset(dataset) {
  state.dataset = dataset;
  if (!dataset) return;
  // A class's `name` and `revision` identify it in requests, also after a rename.
  for (const item of dataset.classes) item.revision = dataset.revision;
  const revisionKey = `revision ${dataset.directory}`;
  for (const key of ["class", "category"].filter(getSelection)) {
    sessionStorage.setItem(key, resolveClassName(getSelection(key), Number(getSelection(revisionKey) ?? dataset.revision)));
  }
  sessionStorage.setItem(revisionKey, dataset.revision);
}

export async function refreshDataset() {
  const [requestTime, viewName] = [performance.now(), getSelectedView()?.name];
  try {
    const dataset = isCollecting() ? await sendViewRequest("GET", "collect", {}, { timeoutMs: REQUEST_TIMEOUT_MS, priority: "high" }) : null;
    if (requestTime < datasetRequestTime || viewName !== getSelectedView()?.name) return;
    datasetRequestTime = requestTime;
    setDataset(dataset);
  } catch (error) {
    if (error.status && error.status !== 401) showMessage(error);
  }
  notifyListeners();
}

/** Each call waits for the previous one, so a slow connection never builds a queue. */
export async function startPolling(intervalMs, callback) {
  for (;;) await Promise.all([sleep(intervalMs), document.hidden || callback().catch(() => {})]);
}

export async function startStore() {
  await refreshViews();
  startPolling(VIEWS_POLL_MS, refreshViews);
  startPolling(DATASET_POLL_MS, async () => state.connection === "connected" && refreshDataset());
  setInterval(notifyListeners, MAX_STATUS_AGE_MS / 5);
  document.addEventListener("visibilitychange", notifyListeners);
}
