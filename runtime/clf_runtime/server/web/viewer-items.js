// What the viewer shows: a dataset file, a history snapshot or a dropped photo.
//
// An item has a `title`, an `origin`, and a `load` function that resolves to the server's inspection. Its `entry` describes
// its file in the dataset. An item that has none yet has `addToClass`, which resolves to a response with a `filed_copy`.

import { buildUrl, generateId, sendRequest } from "./api.js";
import { getClassLabel, getThumbnailUrl } from "./categories.js";
import { describeEvent, formatEventTime, getEventTitle } from "./history-format.js";
import { getSelectedView, sendViewRequest } from "./store.js";
import { uploadFile } from "./uploads.js";

export const getSnapshotUrl = ({ id }) => buildUrl("history/snapshot.jpg", { id });

/** With `isSuspect`, assigning the file's own class confirms its label. */
export function createFileItem(entry, isSuspect = false) {
  const item = {
    entry,
    isSuspect,
    initialName: entry.name,
    title: entry.name.split("/").at(-1),
    origin: entry.capture_time ? `Camera frame of ${formatEventTime(entry.capture_time)}` : `${entry.is_video ? "Clip" : "File"} of ${formatEventTime(entry.mtime / 1e9)}`,
    placeholderUrl: getThumbnailUrl(entry, isSuspect ? 320 : 240),
    load: (query) => sendViewRequest("GET", "collect/inspection", { ...query, file: item.entry.file }),
  };
  return item;
}

export function createSnapshotItem(event) {
  const item = {
    title: getEventTitle(event),
    origin: `Snapshot: ${describeEvent(event)}`,
    viewName: event.view,
    placeholderUrl: getSnapshotUrl(event),
    async load(query) {
      const inspection = await sendRequest("GET", "history/inspection", { ...query, id: event.id });
      item.entry ??= inspection.filed_copy;
      return inspection;
    },
    addToClass: (sendEdit, classQuery) => sendEdit("PUT", "history/label", { ...classQuery, id: event.id }),
  };
  return item;
}

export function createUploadItem(file) {
  return {
    title: file.name,
    origin: "Dropped photo",
    load: (query) => uploadFile("inspection", { ...query, view: getSelectedView()?.name }, file),
    async addToClass(sendEdit, classQuery) {
      if (classQuery.revision === undefined) await sendEdit("POST", "collect/classes", classQuery);
      const response = await sendEdit("POST", "collect/import", { ...classQuery, file: file.name, take: generateId() }, file);
      if (response.duplicate_in) throw new Error(`${file.name} is already in ${getClassLabel(response.duplicate_in)}.`);
      return response;
    },
  };
}
