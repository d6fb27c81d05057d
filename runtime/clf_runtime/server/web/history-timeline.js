// One view's timeline, with its time in each state and its unknown rate.

import { createElement, formatCount, formatPercent, renderKeyedList, setText } from "./dom.js";
import { formatDuration, getStateColor } from "./history-format.js";

const CANVAS_WIDTH = 1200;
/** A shorter state is drawn at this width. It is one step of the server's timeline. */
const MIN_SPAN_WIDTH = 4;
const MAX_LEGEND_ITEMS = 12;

/** `onSelect` receives the clicked position, from 0 to 1. */
export function createTimeline({ view }, onSelect) {
  const canvas = createElement("canvas", { width: CANVAS_WIDTH, height: 1, role: "img", ariaLabel: `Timeline ${view}` });
  canvas.onclick = ({ offsetX }) => onSelect(offsetX / canvas.clientWidth);
  const elements = { canvas, rate: createElement("span", { className: "muted" }), legend: createElement("div", { className: "legend" }) };
  const heading = createElement("div", { className: "row wrap" }, createElement("h3", {}, view), elements.rate);
  return Object.assign(createElement("div", { className: "timeline" }, heading, canvas, elements.legend), { elements });
}

export function renderTimeline({ elements }, { spans, state_seconds, prediction_count, unknown_count }, { since, until }) {
  const totalSeconds = state_seconds.reduce((sum, [, seconds]) => sum + seconds, 0);
  const createLegendItem = ([stateName]) => {
    const item = createElement("span");
    item.style.setProperty("--color", getStateColor(stateName));
    return item;
  };
  renderKeyedList(elements.legend, state_seconds.slice(0, MAX_LEGEND_ITEMS), ([stateName]) => stateName, createLegendItem, (item, [stateName, seconds]) =>
    setText(item, `${stateName} ${formatDuration(seconds)} (${formatPercent(seconds / totalSeconds)})`));
  setText(elements.rate, prediction_count ? `${formatPercent(unknown_count / prediction_count)} unknown, of ${formatCount(prediction_count, "prediction")}` : "No predictions");
  const context = elements.canvas.getContext("2d");
  const scale = CANVAS_WIDTH / (until - since);
  context.clearRect(0, 0, CANVAS_WIDTH, 1);
  for (const [startTime, endTime, stateName] of spans) {
    const [left, right] = [startTime, endTime].map((time) => Math.round((time - since) * scale));
    context.fillStyle = getStateColor(stateName);
    context.fillRect(left, 0, Math.max(right - left, MIN_SPAN_WIDTH), 1);
  }
}
