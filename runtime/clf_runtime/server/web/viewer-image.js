// The viewer's image: loading and prefetching, the heat map, zoom, and the frames of a clip.

import { getElement, setText, sleep } from "./dom.js";
import { getSelectedModel, notifyListeners } from "./store.js";

const FIT_SIZE = 1600;
const ZOOM_SIZE = 8192;
const MIN_ZOOM_FACTOR = 2;
/** Training takes four frames a second from a clip. */
const CLIP_FRAME_MS = 250;

let queuedItems = [];
let isLoading = false;
let isPlaying = false;
let isZoomed = false;
let zoomedSource = null;

function getQuery(item) {
  const needsFullSize = isZoomed && item === queuedItems[0] && !(Math.max(item.result?.width, item.result?.height) <= FIT_SIZE);
  return { size: needsFullSize ? ZOOM_SIZE : FIT_SIZE, heat: getElement("viewer-heatmap").checked, frame: item.frame ?? 0 };
}

// A request fails if it overlaps a move of its file, so a failure holds only for one identifier.
const getCacheKey = (item, isFailure) => JSON.stringify([getQuery(item), getSelectedModel().id, isFailure && item.entry?.file]);
const findPendingItem = () => queuedItems.find((item) => item.cacheKey !== getCacheKey(item, Boolean(item.result?.error)));

// One request at a time, so that a held arrow key builds no queue.
async function loadImages() {
  if (isLoading) return;
  isLoading = true;
  for (let item = findPendingItem(); item; item = findPendingItem()) {
    const [successKey, failureKey] = [getCacheKey(item, false), getCacheKey(item, true)];
    const minDuration = sleep(isPlaying ? CLIP_FRAME_MS : 0);
    item.result = await item.load(getQuery(item)).catch((error) => ({ error: error.message }));
    item.cacheKey = item.result.error ? failureKey : successKey;
    notifyListeners();
    await minDuration;
    if (isPlaying && item === queuedItems[0]) stepClip(item);
  }
  isLoading = false;
}

function stepClip(item) {
  isPlaying = (item.frame ?? 0) + 1 < item.result.frame_count;
  if (isPlaying) item.frame = (item.frame ?? 0) + 1;
}

/** Show the first of `items`, and prefetch the others. An empty list releases all images. */
export function renderImage(items) {
  if (items[0] !== queuedItems[0]) [isPlaying, isZoomed] = [false, false];
  for (const item of queuedItems) if (!items.includes(item)) Object.assign(item, { result: null, cacheKey: null });
  // The first request for a clip decodes all of it.
  queuedItems = items.filter((item, index) => !index || !item.entry?.is_video);
  if (!items.length) return;
  loadImages();
  const [{ result, placeholderUrl, title, frame = 0 }] = items;
  const source = result?.error ? null : (result?.image ?? placeholderUrl);
  // A new element, since an old one keeps showing the previous item until its next source has loaded.
  if (getElement("viewer-image").item !== items[0]) {
    const image = Object.assign(new Image(), { id: "viewer-image", alt: title, item: items[0], draggable: false });
    getElement("viewer-image").replaceWith(image);
  }
  const image = getElement("viewer-image");
  if (source && image.getAttribute("src") !== source) image.src = source;
  image.hidden = !source;
  setText(getElement("viewer-error"), result?.error ?? "");
  renderZoom(image, result);
  getElement("viewer-heatmap-option").hidden = !getSelectedModel().has_heatmap;
  getElement("clip-controls").hidden = !result?.frame_count;
  if (!result?.frame_count) return;
  Object.assign(getElement("clip-frame"), { max: result.frame_count - 1, value: frame });
  setText(getElement("clip-position"), `${frame + 1} / ${result.frame_count}`);
  setText(getElement("clip-play"), isPlaying ? "Pause" : "Play");
}

/** Zoom shows every pixel, and enlarges an image that fits already. */
function renderZoom(image, result) {
  const stage = getElement("viewer-stage");
  const source = isZoomed && result?.width ? queuedItems[0] : null;
  getElement("viewer-zoom").ariaPressed = isZoomed;
  if (source === zoomedSource) return;
  zoomedSource = source;
  const scale = source && Math.max(1, MIN_ZOOM_FACTOR * Math.min(stage.clientWidth / result.width, stage.clientHeight / result.height));
  stage.classList.toggle("zoomed", Boolean(source));
  Object.assign(image.style, { width: source ? `${scale * result.width}px` : "", height: source ? `${scale * result.height}px` : "" });
  stage.scrollTo((stage.scrollWidth - stage.clientWidth) / 2, (stage.scrollHeight - stage.clientHeight) / 2);
}

function toggleZoom() {
  isZoomed = !isZoomed;
  notifyListeners();
}

getElement("viewer-zoom").onclick = getElement("viewer-stage").ondblclick = toggleZoom;
getElement("viewer-heatmap").onchange = notifyListeners;
getElement("clip-frame").oninput = ({ target }) => {
  [queuedItems[0].frame, isPlaying] = [target.valueAsNumber, false];
  notifyListeners();
};
getElement("clip-play").onclick = () => {
  const [item] = queuedItems;
  isPlaying = !isPlaying && item.result.frame_count > 1;
  if (isPlaying) item.frame = ((item.frame ?? 0) + 1) % item.result.frame_count;
  notifyListeners();
};
