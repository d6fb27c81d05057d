// Buttons that are disabled while their own action runs.

import { createButton, showMessage, sleep } from "./dom.js";

/** A control stays disabled for at least this long, so that a double click is one action. */
export const DOUBLE_CLICK_MS = 300;

// Unlike `disabled`, `aria-disabled` keeps the focus.
const renderDisabled = (control) => control.setAttribute("aria-disabled", Boolean(control.isBusy || control.isUnavailable));

export function setEnabled(control, isEnabled) {
  control.isUnavailable = !isEnabled;
  renderDisabled(control);
}

/** Does nothing while `control` is disabled. An exception from `action` is shown. */
export async function runAction(control, action) {
  if (control.isBusy || control.isUnavailable) return;
  control.isBusy = true;
  renderDisabled(control);
  const minDuration = sleep(DOUBLE_CLICK_MS);
  try {
    await action();
  } catch (error) {
    showMessage(error);
  }
  await minDuration;
  control.isBusy = false;
  renderDisabled(control);
}

export function bindAction(control, action) {
  control.onclick = () => runAction(control, action);
  control.onkeydown = (event) => {
    if (event.repeat && event.key === "Enter") event.preventDefault();
  };
  return control;
}

export function bindSubmit(form, action) {
  form.onsubmit = (event) => {
    event.preventDefault();
    runAction(form.querySelector("[type=submit]"), action);
  };
}

export const createActionButton = (text, action, className) => bindAction(createButton(text, null, className), action);
export const isTextInput = (element) => element.matches("input:not([type=checkbox], [type=radio], [type=range], [type=file]), textarea");
