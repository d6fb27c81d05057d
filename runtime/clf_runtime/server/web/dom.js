// DOM helpers. User-supplied names are inserted only as text, never as markup.

const MESSAGE_DURATION_MS = 8000;
const MAX_LISTED_NAMES = 6;

export const getElement = (id) => document.getElementById(id);
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
export const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
export const formatCount = (count, noun, plural = `${noun}s`) => `${count.toLocaleString()} ${count === 1 ? noun : plural}`;
export const formatList = (names) => names.slice(0, MAX_LISTED_NAMES).join(", ") + (names.length > MAX_LISTED_NAMES ? ` and ${names.length - MAX_LISTED_NAMES} more` : "");

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const createButton = (text, onclick, className = "") => createElement("button", { type: "button", onclick, className }, text);

/** Unchanged text is not replaced, so that it can be selected and copied. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Reconcile the children of `parent` with `items` by key, preserving nodes and the focus. */
export function renderKeyedList(parent, items, getKey, create, update = () => {}) {
  const existingNodes = new Map([...parent.children].map((node) => [node.key, node]));
  const focused = document.activeElement;
  const focusedIndex = [...parent.children].findIndex((node) => node.contains(focused));
  const listControls = (node) => [...(node?.querySelectorAll("button, a") ?? [])];
  const controlIndex = listControls(parent.children[focusedIndex]).indexOf(focused);
  const nodes = items.map((item) => {
    const key = getKey(item);
    const node = existingNodes.get(key) ?? Object.assign(create(item), { key });
    existingNodes.delete(key);
    update(node, item);
    return node;
  });
  for (const node of existingNodes.values()) node.remove();
  nodes.forEach((node, index) => {
    if (parent.children[index] !== node) parent.insertBefore(node, parent.children[index] ?? null);
  });
  if (focusedIndex >= 0 && document.activeElement !== focused) {
    const neighbor = nodes[Math.min(focusedIndex, nodes.length - 1)];
    const next = focused.isConnected ? focused : (listControls(neighbor)[controlIndex] ?? listControls(neighbor)[0] ?? neighbor);
    next?.focus({ preventScroll: true });
  }
}

/** `message` is an Error or a string. */
export function showMessage(message) {
  const isError = message instanceof Error;
  // A modal dialog covers the page's own message.
  const element = getElement(getElement("viewer").open ? "viewer-message" : "message");
  Object.assign(element, { textContent: isError ? message.message : message, className: isError ? "error" : "", hidden: false });
  clearTimeout(element.timer);
  element.timer = setTimeout(() => {
    element.hidden = true;
  }, MESSAGE_DURATION_MS);
}
