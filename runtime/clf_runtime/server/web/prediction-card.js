// The card that shows one prediction, of a view or of an upload.

import { createElement, renderKeyedList, formatPercent, setText } from "./dom.js";

const REASONS = {
  unfamiliar: "It is unlike the training images.",
  "low confidence": "The confidence is below the threshold.",
  "no color": "The image has no color, unlike the training images.",
  "too dark": "The image is too dark.",
  "too bright": "The image is too bright.",
  blank: "The image is blank.",
  noise: "The image is only noise.",
  covered: "The lens seems to be covered.",
};

export function createPredictionCard(title, image) {
  const elements = {
    label: createElement("p", { className: "label" }),
    reason: createElement("p", { className: "muted reason" }),
    bars: createElement("div", { className: "bars" }),
    image,
  };
  const text = createElement("div", {}, title, elements.label, elements.reason);
  return Object.assign(createElement("div", { className: "prediction" }, text, image, elements.bars), { elements });
}

export const describeReason = (record) => REASONS[record?.reason] ?? "";

/** With no `record`, the card shows `placeholder`. */
export function renderPrediction(card, record, placeholder, maxBarCount) {
  const { label, reason, image } = card.elements;
  setText(label, record ? record.state : placeholder);
  label.className = `label ${record ? (record.unknown ? "warning" : "") : "muted"}`;
  setText(reason, describeReason(record));
  image.style.visibility = record ? "" : "hidden";
  renderScores(card, record, maxBarCount);
}

export function renderScores(card, record, maxBarCount) {
  card.classList.toggle("unknown", Boolean(record?.unknown));
  const scores = (record?.top ?? []).slice(0, maxBarCount).map((score, rank) => ({ ...score, rank }));
  const createBar = () => createElement("div", { className: "bar" }, createElement("span"), createElement("span"));
  renderKeyedList(card.elements.bars, scores, ({ rank }) => rank, createBar, (bar, score) => {
    setText(bar.firstChild, score.label);
    setText(bar.lastChild, formatPercent(score.confidence));
    bar.style.setProperty("--fraction", formatPercent(score.confidence));
  });
}
