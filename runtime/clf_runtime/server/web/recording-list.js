// The selected class's split counts, and its recordings with the split of each.

import { createThumbnail, getClassQuery, getSelectedCategory, SPLIT_LABELS } from "./categories.js";
import { createActionButton } from "./controls.js";
import { mutateDataset } from "./dataset-edits.js";
import { createElement, formatCount, getElement, renderKeyedList, setText } from "./dom.js";
import { formatTime } from "./history-format.js";
import { createReloader } from "./reloader.js";
import { sendViewRequest, state, subscribe } from "./store.js";

const TIME_OPTIONS = { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" };

let loaded = { className: null, recordings: [] };
const reloadRecordings = createReloader();

function createRecordingCard(recording) {
  const { file, name, split, file_count, capture_time, is_video } = recording;
  const newSplit = split === "train" ? "val" : "train";
  const title = capture_time ? formatTime(capture_time, TIME_OPTIONS) : name.split("/").at(-1);
  const details = `${is_video ? "clip" : formatCount(file_count, "image")} · ${SPLIT_LABELS[split]}`;
  const button = createActionButton(`Use for ${SPLIT_LABELS[newSplit]}`, () => mutateDataset("POST", "split", { split: newSplit, whole_recordings: true }, [file]));
  const text = createElement("div", {}, createElement("b", { title }, title), createElement("p", { className: "muted" }, details));
  return createElement("div", { className: `recording-card ${split}` }, createThumbnail(recording, 240), text, button);
}

subscribe(() => {
  const category = getSelectedCategory();
  getElement("splits").hidden = !(category?.isClass && category.image_count + category.video_count);
  if (getElement("splits").hidden || state.tab !== "data" || getElement("viewer").open) return;
  reloadRecordings([category.name, category.version], async () => {
    loaded = { className: category.name, ...(await sendViewRequest("GET", "collect/recordings", getClassQuery(category))) };
  });
  const recordings = loaded.className === category.name ? loaded.recordings : [];
  const counts = Object.entries(SPLIT_LABELS).map(([split, label]) => category.split_counts[split] && `${category.split_counts[split].toLocaleString()} ${label}`);
  setText(getElement("split-counts"), [...counts, recordings.length && formatCount(recordings.length, "recording")].filter(Boolean).join(" · "));
  renderKeyedList(getElement("recordings"), recordings, ({ file, file_count }) => [file, file_count].join(), createRecordingCard);
});
