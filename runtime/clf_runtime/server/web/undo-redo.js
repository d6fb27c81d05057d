// Undo and Redo, which name their action, and their keyboard shortcuts.

import { bindAction, isTextInput, setEnabled } from "./controls.js";
import { enqueueEdit } from "./dataset-edits.js";
import { getElement, formatCount, showMessage, setText } from "./dom.js";
import { subscribe, state } from "./store.js";

const BUTTON_LABELS = { undo: "Undo", redo: "Redo" };

const revertListeners = [];

/** `listener` receives the files that an undo or redo has moved. */
export const onFilesReverted = (listener) => revertListeners.push(listener);

/** It does not wait for the server, so that repeated presses each revert one action. */
export function applyHistoryAction(direction) {
  enqueueEdit(async (sendEdit) => {
    const { moves, skipped_count, description } = await sendEdit("POST", `collect/${direction}`);
    for (const listener of revertListeners) listener(moves);
    const skippedText = ` ${formatCount(skipped_count, "file")} could not be moved back: changed, moved or deleted since.`;
    if (skipped_count) showMessage(new Error(`${BUTTON_LABELS[direction]}: ${description}.${skippedText}`));
    else if (getElement("viewer").open) showMessage(`${direction === "undo" ? "Undone" : "Redone"}: ${description}.`);
  });
}

subscribe(() => {
  getElement("history").hidden = state.tab === "train" || !(state.dataset?.undo || state.dataset?.redo);
  for (const [direction, label] of Object.entries(BUTTON_LABELS)) {
    const action = state.dataset?.[direction];
    setText(getElement(direction), action ? `${label}: ${action.description}` : label);
    getElement(direction).title = getElement(direction).textContent;
    setEnabled(getElement(direction), Boolean(action));
  }
});

for (const direction of Object.keys(BUTTON_LABELS)) bindAction(getElement(direction), () => applyHistoryAction(direction));

addEventListener("keydown", (event) => {
  const direction = { z: event.shiftKey ? "redo" : "undo", y: "redo" }[event.key?.toLowerCase()];
  if (!direction || !(event.ctrlKey || event.metaKey) || event.altKey || isTextInput(event.target)) return;
  if (!state.dataset || state.tab === "train" || getElement("dialog").open) return;
  event.preventDefault();
  if (!event.repeat) applyHistoryAction(direction);
});
