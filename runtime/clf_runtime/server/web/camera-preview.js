// The selected view's camera preview.

import { sendRequest } from "./api.js";
import { getElement, setText } from "./dom.js";
import { getSelectedView, isLive, isOutdated, REQUEST_TIMEOUT_MS, subscribe, startPolling, state } from "./store.js";

const FRAME_POLL_MS = 66;

const CONNECTION_MESSAGES = { connecting: "Connecting…", unresponsive: "The server is not answering", unauthorized: "The token was refused" };
const CAMERA_MESSAGES = { starting: "Waiting for the camera", lost: "The camera is lost", stalled: "No new frame has come" };

let lastFrame = { time: 0, source: null };

export const getUnavailableReason = (view) => CONNECTION_MESSAGES[state.connection] ?? CAMERA_MESSAGES[view?.camera.state] ?? null;

/** A canvas is blank until the first frame, where an img element would show a broken icon. `isCurrent` can discard a late image. */
export async function drawImageFromUrl(canvas, path, query, isCurrent = () => true) {
  const bitmap = await createImageBitmap(await sendRequest("GET", path, query, { timeoutMs: REQUEST_TIMEOUT_MS }));
  const isDrawn = isCurrent();
  if (isDrawn) Object.assign(canvas, { width: bitmap.width, height: bitmap.height }).getContext("2d").drawImage(bitmap, 0, 0);
  bitmap.close();
  return isDrawn;
}

startPolling(FRAME_POLL_MS, async () => {
  const view = getSelectedView();
  if (state.tab !== "live" || !isLive(view) || getElement("viewer").open) return;
  const { source } = view.camera;
  const query = { view: view.name, whole: true, heat: getElement("heatmap").checked };
  if (!(await drawImageFromUrl(getElement("frame"), "frame.jpg", query, () => getSelectedView()?.camera.source === source))) return;
  lastFrame = { time: performance.now(), source };
  getElement("stage").style.setProperty("--aspect-ratio", getElement("frame").width / getElement("frame").height);
});

subscribe(() => {
  const [view, canvas] = [getSelectedView(), getElement("frame")];
  if (lastFrame.source !== null && lastFrame.source !== view?.camera.source) {
    canvas.getContext("2d").clearRect(0, 0, canvas.width, canvas.height);
    lastFrame = { time: 0, source: null };
  }
  const errorMessage = getUnavailableReason(view) ?? (lastFrame.source === null || isOutdated(lastFrame.time) ? "Waiting for a frame" : "");
  getElement("heatmap-option").hidden = !view?.model.has_heatmap;
  getElement("camera").hidden = !view;
  getElement("stage").classList.toggle("stale", Boolean(errorMessage));
  setText(getElement("frame-status"), errorMessage);
});
