// Modal prompts. Each resolves to null if it is dismissed.

import { DOUBLE_CLICK_MS } from "./controls.js";
import { getElement, createElement } from "./dom.js";

function showDialog(question, { confirmLabel = "", text = null, choices = [] }) {
  getElement("question").textContent = question;
  Object.assign(getElement("dialog-confirm"), { textContent: confirmLabel, hidden: !confirmLabel });
  Object.assign(getElement("dialog-input"), { value: text ?? "", hidden: text === null, disabled: text === null });
  getElement("choices").replaceChildren(...choices.map(({ label }, index) => createElement("button", { value: index }, label)));
  getElement("dialog").returnValue = "";
  getElement("dialog").showModal();
  // The second click of a double click on the opener would hit whatever the dialog puts there.
  getElement("dialog").classList.add("opening");
  setTimeout(() => getElement("dialog").classList.remove("opening"), DOUBLE_CLICK_MS);
  if (text !== null) getElement("dialog-input").select();
  else if (confirmLabel) getElement("dialog-cancel").focus();
  return new Promise((resolve) => {
    getElement("dialog").onclose = () => resolve(getElement("dialog").returnValue);
  });
}

export const promptText = async (question, confirmLabel, text) => ((await showDialog(question, { confirmLabel, text })) ? getElement("dialog-input").value : null);
export const promptChoice = async (question, choices) => choices[await showDialog(question, { choices })] ?? null;
export const promptConfirmation = async (question, confirmLabel) => (await showDialog(question, { confirmLabel })) || null;

getElement("dialog-cancel").onclick = () => getElement("dialog").close();
