// Every view's settled state, and the selected view's latest prediction and state changes.

import { createPredictionCard, describeReason, renderScores } from "./prediction-card.js";
import { drawImageFromUrl, getUnavailableReason } from "./camera-preview.js";
import { getElement, createButton, createElement, renderKeyedList, setText } from "./dom.js";
import { formatEventTime } from "./history-format.js";
import { setSelection, getSelectedView, isLive, subscribe, startPolling, state } from "./store.js";

const INPUT_PREVIEW_POLL_MS = 400;
const MAX_STATE_CHANGES = 4;
const MAX_BAR_COUNT = 5;
/** With more views, their tiles are smaller. */
const MAX_LARGE_TILE_COUNT = 6;

const getRecord = (view) => (isLive(view) && view.record?.label ? view.record : null);

function createStateTile({ name }) {
  const elements = { label: createElement("span", { className: "label" }), pending: createElement("span", { className: "muted pending" }) };
  const tile = name === null ? createElement("div", { className: "state" }) : createButton("", () => setSelection("view", name), "state");
  tile.append(createElement("span", { className: "name" }, name ?? ""), elements.label, elements.pending);
  return Object.assign(tile, { elements });
}

function renderStateTile(tile, view) {
  const [record, unavailableReason] = [getRecord(view), getUnavailableReason(view)];
  // The space lets a multi-label state wrap.
  const settledState = isLive(view) && (record?.labels ? view.state?.replaceAll(",", ", ") : view.state);
  const idleText = view.trigger_only ? "Waiting for a trigger" : "…";
  setText(tile.elements.label, settledState || (unavailableReason ?? view.record?.error ?? (view.model.file ? idleText : "No model yet")));
  setText(tile.elements.pending, record && record.state !== view.state ? `pending: ${record.state}` : "");
  tile.title = [view.name, tile.elements.label.textContent].filter(Boolean).join(": ");
  tile.classList.toggle("unavailable", Boolean(unavailableReason) && view.camera.state !== "starting");
  tile.classList.toggle("idle", !settledState);
  tile.classList.toggle("unknown", settledState === "unknown");
  if (view.name !== null) tile.ariaPressed = view === getSelectedView();
}

function createDetailsCard({ name }) {
  const title = createElement("p", { className: "muted" }, name === null ? "Latest frame" : `Latest frame of ${name}`);
  return createPredictionCard(title, createElement("canvas", { role: "img", ariaLabel: "What the model sees", title: "What the model sees" }));
}

function renderDetailsCard(card, view) {
  const record = getRecord(view);
  card.hidden = !record;
  setText(card.elements.reason, describeReason(record) + (record?.held_state ? ` The state stays ${record.held_state}.` : ""));
  renderScores(card, record, MAX_BAR_COUNT);
}

subscribe(() => {
  const [selected, { views }] = [getSelectedView(), state.server];
  getElement("view-list").hidden = getElement("views").hidden = !selected;
  getElement("views").classList.toggle("compact", views.length > MAX_LARGE_TILE_COUNT);
  renderKeyedList(getElement("views"), views, ({ name }) => name, createStateTile, renderStateTile);
  if (!selected) return;
  renderKeyedList(getElement("view-details"), [selected], ({ name }) => name, createDetailsCard, renderDetailsCard);
  const createChangeItem = ([time, newState]) => createElement("li", {}, `${formatEventTime(time)}: `, createElement("b", {}, newState));
  renderKeyedList(getElement("state-changes"), selected.state_changes.slice(-MAX_STATE_CHANGES).reverse(), String, createChangeItem);
});

startPolling(INPUT_PREVIEW_POLL_MS, async () => {
  const card = getElement("view-details").firstChild;
  if (state.tab === "live" && card && !card.hidden) await drawImageFromUrl(card.elements.image, "seen.jpg", { view: card.key });
});
