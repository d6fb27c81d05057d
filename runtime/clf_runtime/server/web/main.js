// The header and the tabs. Every other module renders its own elements whenever the state changes.

import "./view-list.js";
import "./class-list.js";
import "./playback-controls.js";
import "./undo-redo.js";
import "./frame-recorder.js";
import "./roi-editor.js";
import "./history-panel.js";
import "./label-review.js";
import "./training-panel.js";
import { getUnavailableReason } from "./camera-preview.js";
import { getElement, createElement, formatList, renderKeyedList, setText, showMessage } from "./dom.js";
import { listDroppedFiles } from "./dropped-files.js";
import { importFiles } from "./file-import.js";
import { classifyImages } from "./image-upload.js";
import { notifyListeners, setSelection, getSelectedModel, getSelectedView, isCollecting, subscribe, startStore, state } from "./store.js";

function renderTabs() {
  const hasLiveTab = Boolean(getSelectedView() || getSelectedModel().file);
  const availability = { live: hasLiveTab, history: state.server.has_history, data: isCollecting(), train: isCollecting() };
  const requestedTab = location.hash.slice(1) || (hasLiveTab ? "live" : "data");
  state.tab = availability[requestedTab] === true ? requestedTab : "live";
  getElement("tabs").hidden = !availability.data && !availability.history;
  for (const [tab, isAvailable] of Object.entries(availability)) {
    getElement(`${tab}-tab`).hidden = tab !== state.tab;
    Object.assign(getElement(`tab-${tab}`), { hidden: !isAvailable, ariaCurrent: tab === state.tab ? "page" : null });
  }
}

function renderHeader() {
  const [view, model, views] = [getSelectedView(), getSelectedModel(), state.server.views];
  const failedViews = state.connection === "connected" ? views.filter(({ camera }) => ["lost", "stalled"].includes(camera.state)) : [];
  const failedCameras = Map.groupBy(failedViews, ({ camera }) => camera.source);
  const describeCamera = ([source, group]) => source + (group[0].name === null ? "" : ` (${formatList(group.map(({ name }) => name))})`);
  setText(getElement("camera-alert"), failedViews.length ? `No frames from ${formatList([...failedCameras].map(describeCamera))}` : "");
  const errorMessage = getUnavailableReason(view) ?? (failedViews.length ? "A camera is lost" : null);
  setText(getElement("connection-status"), errorMessage ?? (view ? `${view.camera.source} · ${view.camera.fps.toFixed(0)} fps` : "no camera"));
  getElement("connection-status").classList.toggle("error", Boolean(errorMessage));
  getElement("token").hidden = state.connection !== "unauthorized";
  const name = model.file ? `${model.file} · ${model.id}` : "no model yet";
  setText(getElement("model"), state.connection === "connecting" ? "" : name + (model.error ? ` (a newer file was refused: ${model.error})` : ""));
  getElement("view").hidden = views.length < 2 || ["live", "history"].includes(state.tab);
  renderKeyedList(getElement("view"), views, ({ name }) => name, ({ name }) => createElement("option", { value: name ?? "" }, name ?? ""));
  if (document.activeElement !== getElement("view")) getElement("view").value = view?.name ?? "";
}

function handleDroppedFiles(files) {
  if (!files.length) return showMessage("The drop had no files.");
  if (state.tab === "data") return importFiles(files);
  if (!getSelectedModel().file) return showMessage("There is no model yet. To import photos into a class, drop them on the Data tab.");
  location.hash = "live";
  notifyListeners();
  classifyImages(files);
}

subscribe(renderTabs, true);
subscribe(renderHeader);
addEventListener("hashchange", notifyListeners);
getElement("view").onchange = () => setSelection("view", getElement("view").value);

document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  listDroppedFiles(event.dataTransfer).then(handleDroppedFiles).catch(showMessage);
};

startStore();
