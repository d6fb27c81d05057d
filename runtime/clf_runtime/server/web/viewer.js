// The viewer, which steps through a list of items and files each under a class. See `viewer-items.js`.

import { formatSuggestion, getClassLabel, getClassQuery, listClassChoices, SPLIT_LABELS } from "./categories.js";
import { bindAction, createActionButton, runAction, setEnabled } from "./controls.js";
import { enqueueEdit } from "./dataset-edits.js";
import { createElement, getElement, renderKeyedList, setText, showMessage } from "./dom.js";
import { createPredictionCard, renderPrediction } from "./prediction-card.js";
import { getSelectedModel, isCollecting, notifyListeners, resolveClassName, setSelection, state, subscribe } from "./store.js";
import { applyHistoryAction, onFilesReverted } from "./undo-redo.js";
import { renderImage } from "./viewer-image.js";

const PREFETCH_COUNT = 2;
const CLASS_KEYS = [..."1234567890"];
const MAX_BAR_COUNT = 3;

/** Items stay in the list when their files move, so that stepping back finds them. */
let list = null;

const predictionCard = createPredictionCard(createElement("p", { className: "muted" }, "The active model"), createElement("span"));
getElement("viewer-prediction").append(predictionCard);

const getItem = () => list.items[list.index];
const getClassName = ({ entry }) => entry?.class_name && resolveClassName(entry.class_name, entry.revision);

/** `loadMore` receives the items, and resolves to those that follow. `offset` and `total` locate `items` in the whole list. */
export function openViewer(items, index, { loadMore = null, offset = 0, total = 0 } = {}) {
  list = { items, loadMore, offset, total };
  getElement("viewer-message").hidden = true;
  showItem(index);
  getElement("viewer").showModal();
  notifyListeners();
}

async function extendList() {
  const current = list;
  const { loadMore } = current;
  current.loadMore = null;
  const newItems = await loadMore(current.items).catch((error) => showMessage(error) ?? []);
  current.items.push(...newItems);
  if (newItems.length) current.loadMore = loadMore;
  notifyListeners();
}

function showItem(index) {
  list.index = Math.min(Math.max(index, 0), list.items.length - 1);
  if (getItem().viewName) setSelection("view", getItem().viewName);
  if (list.loadMore && list.index + 2 * PREFETCH_COUNT >= list.items.length) extendList();
  notifyListeners();
}

/** Step to the next item without waiting, so that the next key press applies to it. */
function editItem(sendItemEdit) {
  const [item, isLast] = [getItem(), list.index === list.items.length - 1 && list.items.length > 1];
  enqueueEdit(async (sendEdit) => {
    const response = await sendItemEdit(item, sendEdit);
    item.entry = response.filed_copy ?? response.moves?.[0] ?? item.entry;
    if (getElement("viewer").open) showMessage(`${item.title} → ${describeLocation(item)}.${isLast ? " That was the last one." : ""}`);
    notifyListeners();
  });
  showItem(list.index + 1);
}

function assignClass(choice) {
  editItem((item, sendEdit) => {
    if (!item.entry) return item.addToClass(sendEdit, getClassQuery(choice));
    const isConfirmation = item.isSuspect && getClassName(item) === choice.name;
    return sendEdit("POST", `collect/${isConfirmation ? "accept" : "move"}`, getClassQuery(choice), [item.entry.file]);
  });
}

function removeItem() {
  const { entry } = getItem();
  if (entry && !entry.original_name) editItem((item, sendEdit) => sendEdit("POST", "collect/remove", {}, [item.entry.file]));
}

function describeLocation(item) {
  const { entry } = item;
  if (!entry) return isCollecting() ? "Not in the dataset" : "Start clf-run with --collect to file it under a class.";
  const location = entry.original_name ? "Bin" : entry.class_name ? getClassLabel(getClassName(item)) : "Unlabelled";
  const suggestion = item.isSuspect && entry.predicted_class ? ` · training suggests ${formatSuggestion(entry)}` : "";
  return `${location} · ${SPLIT_LABELS[entry.split]} split${suggestion}`;
}

function renderClassButtons(item) {
  const choices = listClassChoices().map((choice, index) => ({ ...choice, shortcut: CLASS_KEYS[index] ?? "" }));
  const createClassButton = ({ shortcut, label }) => {
    const button = createActionButton(label, () => assignClass(button.choice));
    if (shortcut) button.prepend(createElement("kbd", { ariaHidden: true }, shortcut));
    return Object.assign(button, { ariaKeyShortcuts: shortcut || null });
  };
  renderKeyedList(getElement("viewer-classes"), choices, ({ name, label, shortcut }) => [name, label, shortcut].join("/"), createClassButton, (button, choice) =>
    Object.assign(button, { choice, ariaPressed: choice.name === getClassName(item) }));
}

subscribe(() => {
  if (!getElement("viewer").open) return renderImage([]);
  const { items, index, offset, total } = list;
  const item = getItem();
  renderImage([...items.slice(index, index + 1 + PREFETCH_COUNT), ...items.slice(Math.max(0, index - 1), index)]);
  const { entry, result } = item;
  setText(getElement("viewer-title"), item.title);
  setText(getElement("viewer-position"), `${(offset + index + 1).toLocaleString()} of ${Math.max(total, offset + items.length).toLocaleString()}`);
  setText(getElement("viewer-location"), describeLocation(item));
  const size = result?.width && `${result.width} × ${result.height}`;
  setText(getElement("viewer-origin"), [item.origin, entry?.original_name ?? entry?.name, size].filter(Boolean).join(" · "));
  getElement("viewer-prediction").hidden = !getSelectedModel().file;
  renderPrediction(predictionCard, result?.record?.label ? result.record : null, "…", MAX_BAR_COUNT);
  renderClassButtons(item);
  getElement("viewer-edits").hidden = !state.dataset;
  getElement("viewer-restore").hidden = !entry?.original_name;
  getElement("viewer-remove").hidden = Boolean(entry?.original_name);
  setEnabled(getElement("viewer-remove"), Boolean(entry));
  setEnabled(getElement("viewer-undo"), Boolean(state.dataset?.undo));
  setEnabled(getElement("viewer-previous"), index > 0);
  setEnabled(getElement("viewer-next"), index < items.length - 1);
});

onFilesReverted((moves) => {
  if (!getElement("viewer").open) return;
  const movesByName = new Map(moves.map((move) => [move.old_name, move]));
  const firstIndex = list.items.findIndex(({ entry }) => movesByName.has(entry?.name));
  for (const item of list.items) item.entry = movesByName.get(item.entry?.name) ?? item.entry;
  if (firstIndex >= 0) showItem(firstIndex);
});

function findKeyAction({ key, code, target, repeat }) {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (step) return target.type === "range" ? null : () => showItem(list.index + step);
  if (repeat) return null;
  // On AZERTY keyboards, the digits need Shift.
  const choice = listClassChoices()[CLASS_KEYS.indexOf(code.match(/^Digit(\d)$/)?.[1] ?? key)];
  if (choice) return () => assignClass(choice);
  const clickElement = (id) => () => getElement(id).click();
  return { delete: removeItem, backspace: removeItem, h: clickElement("viewer-heatmap"), z: clickElement("viewer-zoom") }[key.toLowerCase()];
}

addEventListener("keydown", (event) => {
  const action = getElement("viewer").open && !(event.ctrlKey || event.metaKey || event.altKey) && findKeyAction(event);
  if (!action) return;
  event.preventDefault();
  action();
});
getElement("viewer-previous").onclick = () => showItem(list.index - 1);
getElement("viewer-next").onclick = () => showItem(list.index + 1);
getElement("viewer-close").onclick = () => getElement("viewer").close();
getElement("viewer").onclose = notifyListeners;
// Remove and Restore replace each other, so a double click on one must not reach the other.
const editControls = getElement("viewer-edits");
getElement("viewer-remove").onclick = () => runAction(editControls, removeItem);
getElement("viewer-restore").onclick = () => runAction(editControls, () => editItem((item, sendEdit) => sendEdit("POST", "collect/restore", {}, [item.entry.file])));
bindAction(getElement("viewer-undo"), () => applyHistoryAction("undo"));
