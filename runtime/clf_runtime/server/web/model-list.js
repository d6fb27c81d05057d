// The Train tab's list of model versions.

import { buildUrl } from "./api.js";
import { createActionButton, setEnabled } from "./controls.js";
import { createElement, formatList, formatPercent, getElement, renderKeyedList } from "./dom.js";
import { formatTime } from "./history-format.js";
import { getSelectedModel, getSelectedView, isCollecting, notifyListeners, refreshViews, sendViewRequest, startPolling, state } from "./store.js";

const VERSIONS_POLL_MS = 1500;
const TIME_OPTIONS = { dateStyle: "medium", timeStyle: "short" };
const TASK_LABELS = { anomaly: "Anomaly detection", multi: "Multi-label" };
const PRESET_LABELS = { balanced: "Balanced", accurate: "Accurate" };

let loaded = { viewName: null, versions: [] };

async function refreshVersions() {
  const viewName = getSelectedView()?.name;
  loaded = { viewName, ...(await sendViewRequest("GET", "train/versions")) };
  notifyListeners();
}

function describeRecipe({ task, metrics }) {
  const mode = metrics?.arch && (PRESET_LABELS[metrics.preset] ?? (metrics.freeze ? "Quick" : "Thorough"));
  return [task ? TASK_LABELS[task] : "External model", mode, metrics?.arch].filter(Boolean).join(" · ");
}

function describeCounts({ train_pictures, val_pictures, test_pictures }) {
  const counts = { training: train_pictures, validation: val_pictures, test: test_pictures };
  const text = Object.entries(counts).filter(([, count]) => count).map(([split, count]) => `${count.toLocaleString()} ${split}`).join(", ");
  return text && `${text} images`;
}

/** Older metrics files lack the counts. */
function describeOutcomes({ val_correct, val_unknown, val_wrong, val_unknown_share }) {
  if (val_correct !== undefined) return `Validation: ${val_correct} correct, ${val_unknown} unknown, ${val_wrong} wrong.`;
  return val_unknown_share === undefined ? "" : `Validation: ${formatPercent(val_unknown_share)} unknown.`;
}

function describeDate({ version, file_time, metrics }) {
  if (metrics?.start_time) return formatTime(metrics.start_time, TIME_OPTIONS);
  return `${version ? "Replaced" : "Installed"} ${formatTime(file_time, TIME_OPTIONS)}`;
}

async function activateVersion({ version }) {
  await sendViewRequest("POST", "train/back", { to: version });
  await Promise.all([refreshViews(), refreshVersions()]);
}

function createVersionCard(item) {
  const { id, is_active, labels, metrics } = item;
  const createLine = (text, className = "") => createElement("p", { className }, text ?? "");
  const heading = createElement("div", { className: "row wrap" }, createElement("h3", {}, describeDate(item)), createElement("code", { className: "muted" }, id));
  const actions = createElement("div", { className: "row wrap" });
  const activateButton = is_active ? null : createActionButton("Activate", () => activateVersion(item));
  if (is_active) heading.append(createElement("span", { className: "badge" }, "Active"));
  else actions.append(activateButton);
  if (typeof metrics?.report === "string") {
    const href = buildUrl("train/report", { view: loaded.viewName, version: is_active ? null : metrics.report });
    actions.append(createElement("a", { className: "button", href, target: "_blank", rel: "noopener" }, "Report"));
  }
  const details = [describeRecipe(item), metrics && describeCounts(metrics), formatList(labels)].filter(Boolean).join(" · ");
  const lines = [createLine(details, "muted"), createLine(metrics ? metrics.headline : "It has no metrics file."), createLine(metrics && describeOutcomes(metrics))];
  return Object.assign(createElement("li", { className: `version${is_active ? " active" : ""}` }, heading, ...lines, actions), { activateButton });
}

export function renderModelList(isTraining) {
  const versions = loaded.viewName === getSelectedView()?.name ? loaded.versions : [];
  getElement("model-list").hidden = !versions.length && !getSelectedModel().file;
  renderKeyedList(getElement("versions"), versions, JSON.stringify, createVersionCard, ({ activateButton }) => activateButton && setEnabled(activateButton, !isTraining));
}

const isShown = () => state.tab === "train" && isCollecting() && state.connection === "connected";
startPolling(VERSIONS_POLL_MS, async () => isShown() && refreshVersions());
addEventListener("hashchange", () => setTimeout(() => isShown() && refreshVersions().catch(() => {})));
