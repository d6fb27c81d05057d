// Classifying uploaded images. Each has its own card, so responses cannot overwrite each other.

import { createPredictionCard, renderPrediction } from "./prediction-card.js";
import { getElement, createButton, createElement } from "./dom.js";
import { getSelectedModel, getSelectedView, subscribe } from "./store.js";
import { uploadFile } from "./uploads.js";
import { openViewer } from "./viewer.js";
import { createUploadItem } from "./viewer-items.js";

let modelId = null;
let isProcessing = false;

const listCards = () => [...getElement("uploads").children];

function resetCard(card) {
  card.modelId = null;
  renderPrediction(card, null, "…");
}

// One at a time, which leaves the browser's connections free for the camera preview.
async function processQueue() {
  if (isProcessing) return;
  isProcessing = true;
  const findPendingCard = () => modelId && listCards().find((card) => card.modelId !== modelId);
  for (let card = findPendingCard(); card; card = findPendingCard()) {
    card.modelId = modelId;
    try {
      const record = await uploadFile("predict", { seen: true, view: getSelectedView()?.name }, card.file);
      card.elements.image.firstChild.src = record.heat ?? record.seen;
      if (card.modelId === modelId) renderPrediction(card, record, "", 3);
    } catch (error) {
      renderPrediction(card, null, error.message);
    }
  }
  isProcessing = false;
}

export function classifyImages(files) {
  const newCards = files.map((file) => {
    const title = createElement("p", { className: "muted name" }, file.name);
    const viewFile = () => openViewer(listCards().map(({ viewerItem }) => viewerItem), listCards().indexOf(card));
    const card = createPredictionCard(title, createButton(createElement("img", { alt: `View ${file.name}` }), viewFile, "preview"));
    return Object.assign(card, { file, viewerItem: createUploadItem(file) });
  });
  newCards.forEach(resetCard);
  getElement("uploads").prepend(...newCards);
  newCards[0]?.scrollIntoView({ block: "center" });
  processQueue();
}

subscribe(() => {
  getElement("upload").hidden = !getSelectedModel().file;
  getElement("clear-uploads").hidden = !listCards().length;
  if (getSelectedModel().id !== modelId) {
    modelId = getSelectedModel().id;
    listCards().forEach(resetCard);
    processQueue();
  }
});

getElement("file").onchange = ({ target }) => {
  classifyImages([...target.files]);
  target.value = ""; // So that the same file can be selected again.
};
getElement("clear-uploads").onclick = () => {
  getElement("uploads").replaceChildren();
  getElement("file").focus();
};
