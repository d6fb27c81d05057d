// The History tab: the selected period, its timelines and its events.

import { buildUrl, sendRequest } from "./api.js";
import { bindAction, setEnabled } from "./controls.js";
import { createButton, createElement, getElement, renderKeyedList, setText } from "./dom.js";
import { formatEventTime, formatTime, getEventTitle, getStateColor } from "./history-format.js";
import { createTimeline, renderTimeline } from "./history-timeline.js";
import { startPolling, state, subscribe } from "./store.js";
import { openViewer } from "./viewer.js";
import { createSnapshotItem, getSnapshotUrl } from "./viewer-items.js";

const HISTORY_POLL_MS = 5000;
const PAGE_SIZE = 48;
const AXIS_INTERVALS = 4;

/** An `until` of null follows the present. `pageIds` holds the `before` of each page but the first. */
const selection = { until: null, view: null, eventsUntil: null, pageIds: [] };
let period = null;
let listedEvents = [];
let nextPageId = null;
let lastRequestId = 0;
let wasVisible = false;

function changeSelection(changes) {
  Object.assign(selection, { view: null, eventsUntil: null, pageIds: [] }, changes);
  return refreshHistory();
}

function viewSnapshot({ id }) {
  const events = listedEvents.filter(({ has_snapshot }) => has_snapshot);
  openViewer(events.map(createSnapshotItem), events.findIndex((event) => event.id === id));
}

function createEventTile(event) {
  const title = getEventTitle(event);
  let preview = createElement("p", { className: "no-snapshot muted" }, "No snapshot");
  if (event.has_snapshot) {
    const image = createElement("img", { loading: "lazy", src: getSnapshotUrl(event), alt: `Snapshot: ${title}`, draggable: false });
    preview = createButton(image, () => viewSnapshot(event), "preview");
  }
  const caption = createElement("p", { className: "event-title" }, event.view ? `${event.view}: ${title}` : title);
  caption.style.setProperty("--color", event.state ? getStateColor(event.state) : "var(--border)");
  const details = createElement("p", { className: "muted" }, formatEventTime(event.time));
  return createElement("div", { className: "tile" }, preview, caption, details);
}

function renderPeriod() {
  const { since, until, views } = period;
  const dateOptions = { weekday: "short", month: "short", day: "numeric", hour: "numeric", minute: "2-digit" };
  setText(getElement("period"), `${formatTime(since, dateOptions)} – ${formatTime(until, dateOptions)}`);
  setEnabled(getElement("later"), selection.until !== null);
  const tickOptions = until - since > 86400 ? { weekday: "short", hour: "numeric" } : { hour: "numeric", minute: "2-digit" };
  const ticks = Array.from({ length: AXIS_INTERVALS + 1 }, (_, index) => since + ((until - since) * index) / AXIS_INTERVALS);
  getElement("time-axis").replaceChildren(...ticks.map((time) => createElement("span", {}, formatTime(time, tickOptions))));
  const selectTime = (view, fraction) => changeSelection({ view, eventsUntil: period.since + fraction * (period.until - period.since) });
  renderKeyedList(getElement("timelines"), views, ({ view }) => view,
    (timeline) => createTimeline(timeline, (fraction) => selectTime(timeline.view, fraction)),
    (node, timeline) => renderTimeline(node, timeline, period));
}

function renderEvents({ events, next }, query) {
  [listedEvents, nextPageId] = [events, next];
  const isFiltered = selection.eventsUntil !== null;
  setText(getElement("events-title"), `Events${selection.view ? ` of ${selection.view}` : ""}${isFiltered ? ` before ${formatEventTime(selection.eventsUntil)}` : ""}`);
  getElement("all-events").hidden = !isFiltered;
  getElement("export-events").href = buildUrl("history/events.csv", query);
  getElement("no-events").hidden = events.length > 0;
  renderKeyedList(getElement("events"), events, ({ id }) => id, createEventTile);
  getElement("event-pages").hidden = !selection.pageIds.length && next === null;
  setEnabled(getElement("newer-events"), selection.pageIds.length > 0);
  setEnabled(getElement("older-events"), next !== null);
}

async function refreshHistory() {
  const requestId = ++lastRequestId;
  try {
    const timeline = await sendRequest("GET", "history/timeline", { until: selection.until, hours: getElement("period-hours").value });
    const query = { view: selection.view, since: timeline.since, until: selection.eventsUntil ?? timeline.until };
    const page = await sendRequest("GET", "history", { ...query, limit: PAGE_SIZE, before: selection.pageIds.at(-1) });
    if (requestId !== lastRequestId) return;
    period = timeline;
    renderPeriod();
    renderEvents(page, query);
    setText(getElement("history-error"), timeline.error ? `Recording is failing: ${timeline.error}` : "");
  } catch (error) {
    setText(getElement("history-error"), error.message);
  }
}

function shiftPeriod(direction) {
  if (!period) return;
  const until = period.until + direction * (period.until - period.since);
  return changeSelection({ until: until > period.now ? null : until });
}

const changePage = (pageIds) => changeSelection({ ...selection, pageIds });

subscribe(() => {
  const isVisible = state.tab === "history";
  if (isVisible && !wasVisible) refreshHistory();
  wasVisible = isVisible;
});

bindAction(getElement("earlier"), () => shiftPeriod(-1));
bindAction(getElement("later"), () => shiftPeriod(1));
getElement("all-events").onclick = () => changeSelection({});
getElement("period-hours").onchange = () => {
  // A shorter period shows the time that was clicked.
  const clickedHourEnd = selection.eventsUntil && Math.ceil(selection.eventsUntil / 3600) * 3600;
  const until = clickedHourEnd ?? selection.until;
  changeSelection({ until: until > period?.now ? null : until });
};
bindAction(getElement("older-events"), () => changePage([...selection.pageIds, nextPageId]));
bindAction(getElement("newer-events"), () => changePage(selection.pageIds.slice(0, -1)));
startPolling(HISTORY_POLL_MS, async () => state.tab === "history" && refreshHistory());
