// The region-of-interest overlay and its editor.

import { bindAction, bindSubmit } from "./controls.js";
import { promptConfirmation } from "./dialogs.js";
import { sendRequest } from "./api.js";
import { getElement, createElement, renderKeyedList, showMessage, setText } from "./dom.js";
import { notifyListeners, setSelection, getSelectedView, isLive, subscribe, refreshViews, state } from "./store.js";

const MIN_ROI_SIZE = 0.02;
const KEY_STEP = 0.01;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const INITIAL_ROI = [0.3, 0.3, 0.4, 0.4];

/** The view that is being edited, whether a new view is being added from it, and its region. */
let draft = null;

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
const isFullFrame = ([, , width, height]) => width === 1 && height === 1;
const translateRoi = ([x, y, width, height], dx, dy) => [clamp(x + dx, 0, 1 - width), clamp(y + dy, 0, 1 - height), width, height];
const resizeRoi = ([x, y, width, height], dx, dy) => [x, y, clamp(width + dx, MIN_ROI_SIZE, 1 - x), clamp(height + dy, MIN_ROI_SIZE, 1 - y)];

function positionElement(node, roi) {
  const [left, top, width, height] = roi.map((fraction) => `${100 * fraction}%`);
  Object.assign(node.style, { left, top, width, height });
}

function renderRegions() {
  const selected = getSelectedView();
  if (draft && draft.view !== selected?.name) draft = null;
  const isShown = (view) => view.camera.source === selected.camera.source && !isFullFrame(view.roi) && !(view === selected && draft && !draft.isNew);
  const createRegionElement = () => createElement("div", { className: "region" }, createElement("b"));
  renderKeyedList(getElement("regions"), state.server.views.filter(isShown), ({ name }) => name, createRegionElement, (node, view) => {
    const viewState = isLive(view) && view.state;
    positionElement(node, view.roi);
    node.classList.toggle("selected", view === selected);
    setText(node.firstChild, [view.name, viewState].filter(Boolean).join(": "));
  });
  getElement("roi-draft").hidden = getElement("roi-editor").hidden = !draft;
  getElement("region-buttons").hidden = Boolean(draft);
  getElement("stage").classList.toggle("editing", Boolean(draft));
  if (draft) positionElement(getElement("roi-draft"), draft.roi);
  getElement("command").hidden = !state.server.command;
  setText(getElement("command").lastChild, state.server.command ?? "");
}

function openEditor(isNew) {
  const view = getSelectedView();
  // The first region replaces the unnamed full-frame view.
  const isAdded = isNew && !(view.name === null && isFullFrame(view.roi));
  const hasSibling = state.server.views.some((other) => other !== view && other.camera.source === view.camera.source);
  draft = { view: view.name, isNew: isAdded, roi: isNew ? INITIAL_ROI : view.roi };
  Object.assign(getElement("region-name"), { value: isNew ? "" : (view.name ?? ""), required: isAdded || view.name !== null });
  getElement("region-remove").hidden = isNew || !hasSibling;
  notifyListeners();
  getElement("roi-draft").focus();
}

function closeEditor() {
  draft = null;
  notifyListeners();
  getElement("region-edit").focus({ preventScroll: true });
}

function getPointerPosition(event) {
  const { left, top, width, height } = getElement("stage").getBoundingClientRect();
  return [clamp((event.clientX - left) / width, 0, 1), clamp((event.clientY - top) / height, 0, 1)];
}

getElement("stage").onpointerdown = (downEvent) => {
  if (!draft) return;
  const [[x0, y0], startRoi] = [getPointerPosition(downEvent), draft.roi];
  const isMove = downEvent.target === getElement("roi-draft") && !isFullFrame(startRoi);
  getElement("stage").setPointerCapture(downEvent.pointerId);
  getElement("stage").onpointermove = (event) => {
    const [x, y] = getPointerPosition(event);
    const drawnRoi = [Math.min(x, x0), Math.min(y, y0), Math.abs(x - x0), Math.abs(y - y0)];
    if (!draft) return;
    if (downEvent.target === getElement("roi-handle")) draft.roi = resizeRoi(startRoi, x - x0, y - y0);
    else if (isMove) draft.roi = translateRoi(startRoi, x - x0, y - y0);
    else if (Math.min(drawnRoi[2], drawnRoi[3]) >= MIN_ROI_SIZE) draft.roi = drawnRoi;
    renderRegions();
  };
};
getElement("stage").onlostpointercapture = () => {
  getElement("stage").onpointermove = null;
};

getElement("roi-draft").onkeydown = (event) => {
  if (event.key === "Escape") closeEditor();
  if (!ARROWS[event.key]) return;
  event.preventDefault();
  draft.roi = (event.shiftKey ? resizeRoi : translateRoi)(draft.roi, ...ARROWS[event.key].map((sign) => sign * KEY_STEP));
  renderRegions();
};

async function saveView(method, query, name) {
  try {
    await sendRequest(method, "views", { view: draft.view, ...query });
    await refreshViews();
    setSelection("view", name);
    closeEditor();
    showMessage(`Saved in ${state.server.config}.`);
    getElement("roi-override").hidden = !state.server.has_roi_override;
  } catch (error) {
    showMessage(error);
  }
}

bindSubmit(getElement("roi-editor"), () => {
  const [[x, y, width, height], name] = [draft.roi, getElement("region-name").value.trim()];
  return saveView("PUT", { x, y, width, height, name, new: draft.isNew }, name);
});
bindAction(getElement("region-remove"), async () => {
  if (await promptConfirmation(`Remove the view ${draft.view}? Its images and its model stay.`, "Remove")) await saveView("DELETE", {}, "");
});
getElement("region-edit").onclick = () => openEditor(false);
getElement("region-new").onclick = () => openEditor(true);
getElement("region-cancel").onclick = closeEditor;
subscribe(renderRegions);
