// Pausing and seeking a video file that is used as a camera.

import { bindAction } from "./controls.js";
import { getElement, showMessage, setText } from "./dom.js";
import { sendViewRequest, getSelectedView, subscribe, refreshViews } from "./store.js";

// After a seek, the slider ignores the server's position for this long.
const SEEK_GRACE_MS = 800;

let lastSeekTime = 0;

const formatTime = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
const controlPlayback = (query) => sendViewRequest("POST", "clip", query).then(refreshViews, showMessage);

subscribe(() => {
  const playback = getSelectedView()?.playback;
  getElement("playback").hidden = !playback;
  if (!playback) return;
  setText(getElement("pause"), playback.paused ? "Play" : "Pause");
  setText(getElement("playback-time"), `${formatTime(playback.position)} / ${formatTime(playback.duration)}`);
  getElement("position").max = playback.duration;
  if (Date.now() - lastSeekTime > SEEK_GRACE_MS) getElement("position").value = playback.position;
});

bindAction(getElement("pause"), () => controlPlayback({ paused: !getSelectedView().playback.paused }));
getElement("position").oninput = () => {
  lastSeekTime = Date.now();
  controlPlayback({ seconds: getElement("position").value });
};
