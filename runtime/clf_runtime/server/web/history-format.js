// Text and colors for the history's events, states and times.

import { formatPercent } from "./dom.js";

const RESERVED_COLORS = new Map([["unknown", "#e0a62b"], ["lost", "#d6453d"]]);
const STATE_COLORS = ["#2f9e6e", "#3f7fd9", "#9a66d4", "#27a9bd", "#d8699f", "#8a9a35", "#8c6f56", "#66758a"];

const assignedColors = new Map();

/** A state keeps its color in every view, until the page is reloaded. */
export function getStateColor(stateName) {
  if (RESERVED_COLORS.has(stateName)) return RESERVED_COLORS.get(stateName);
  if (!assignedColors.has(stateName)) assignedColors.set(stateName, STATE_COLORS[assignedColors.size % STATE_COLORS.length]);
  return assignedColors.get(stateName);
}

export function formatDuration(seconds) {
  if (seconds < 59.5) return `${Math.round(seconds)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** `timestamp` is in Unix seconds. `options` are those of `Intl.DateTimeFormat`. */
export const formatTime = (timestamp, options) => new Date(1000 * timestamp).toLocaleString(undefined, options);
export const formatEventTime = (timestamp) => formatTime(timestamp, { month: "short", day: "numeric", hour: "numeric", minute: "2-digit", second: "2-digit" });

export function getEventTitle(event) {
  if (event.type === "model") return `Model ${event.model_id ?? event.file}`;
  if (event.type === "camera") return `Camera ${event.event}`;
  if (event.type === "clock") return "The clock changed";
  return event.type === "trigger" ? `Trigger: ${event.state ?? "failed"}` : event.state;
}

export function describeEvent({ view, label, confidence, reason, error, request_id, model_id, time }) {
  const details = [view, formatEventTime(time), label && `${label} ${formatPercent(confidence)}`, reason, error];
  return [...details, request_id && `request ${request_id}`, model_id && `model ${model_id}`].filter(Boolean).join(" · ");
}
