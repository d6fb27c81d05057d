// One page of a category's files, and selecting, moving and removing them.

import { bindAction, createActionButton, setEnabled } from "./controls.js";
import { dismissFiles, editCounts, getSuggestionQuery, isDismissed, mutateDataset } from "./dataset-edits.js";
import { promptChoice } from "./dialogs.js";
import { getElement, createButton, createElement, renderKeyedList, setText } from "./dom.js";
import { TRASH, formatSuggestion, getClassQuery, getSelectedCategory, REVIEW, createThumbnail, SPLIT_LABELS, UNLABELED } from "./categories.js";
import { createReloader } from "./reloader.js";
import { sendViewRequest, notifyListeners, getSelectedModel, subscribe, state } from "./store.js";
import { openViewer } from "./viewer.js";
import { createFileItem } from "./viewer-items.js";

const CATEGORY_DESCRIPTIONS = {
  [UNLABELED]: "Frames that the model was unsure of, and images that you put here. Those that would teach it most come first.",
  [TRASH]: "Training skips these. They stay until you empty the bin.",
};
const EMPTY_PAGE = { files: [], total: 0, page_size: 0, pending_count: 0 };

let page = EMPTY_PAGE;
let start = 0;
let categoryKey = null;
let selectionAnchor = null;
const selectedFiles = new Set();
const reloadPage = createReloader();

const listShownFiles = () => page.files.filter(({ file }) => !isDismissed(file, page.requestTime));
const fetchPage = (category, offset) => sendViewRequest("GET", "collect/files", { ...getClassQuery(category), start: offset });

async function loadPage(requestTime) {
  const pageKey = [categoryKey, start].join();
  const response = await fetchPage(getSelectedCategory(), start);
  if (pageKey !== [categoryKey, start].join()) return false;
  const preservesOrder = getSelectedCategory()?.name === UNLABELED && !page.pending_count && page.modelId === getSelectedModel().id;
  page = { ...(preservesOrder ? preserveOrder(response) : response), modelId: getSelectedModel().id, requestTime };
  if (start && start >= response.total) start = Math.max(0, start - response.page_size);
  for (const file of selectedFiles) if (!page.files.some((item) => item.file === file)) selectedFiles.delete(file);
  return !response.pending_count;
}

// New frames go last, so that a click cannot label a tile that has just moved under the pointer.
function preserveOrder(response) {
  const order = new Map(page.files.map(({ name }, index) => [name, index]));
  const getRank = ({ name }) => order.get(name) ?? order.size;
  return { ...response, files: [...response.files].sort((a, b) => getRank(a) - getRank(b)) };
}

function toggleSelection(file, event) {
  const files = listShownFiles().map((item) => item.file);
  const rangeEnds = [files.indexOf(event.shiftKey && files.includes(selectionAnchor) ? selectionAnchor : file), files.indexOf(file)];
  const isSelected = !selectedFiles.has(file);
  for (const item of files.slice(Math.min(...rangeEnds), Math.max(...rangeEnds) + 1)) selectedFiles[isSelected ? "add" : "delete"](item);
  selectionAnchor = file;
  notifyListeners();
}

function viewFile(file) {
  const [category, pageStart, entries] = [getSelectedCategory(), start, listShownFiles()];
  // Edits that are still queued will shift the later files forward, so the requested pages overlap.
  async function loadMore(items) {
    const knownNames = new Set(items.flatMap(({ entry, initialName }) => [entry.name, initialName]));
    const remainingCount = items.filter(({ entry, initialName }) => entry.name === initialName).length - (editCounts.started - editCounts.finished);
    const overlap = page.page_size / 2;
    for (let offset = pageStart + Math.max(0, remainingCount - overlap); ; offset += overlap) {
      const { files, total } = await fetchPage(category, offset);
      const newEntries = files.filter(({ name }) => !knownNames.has(name));
      if (newEntries.length || offset + files.length >= total) return newEntries.map((entry) => createFileItem(entry));
    }
  }
  openViewer(entries.map((entry) => createFileItem(entry)), entries.findIndex((entry) => entry.file === file), { loadMore, offset: start, total: page.total });
}

function createTile(entry) {
  const { file, name, split, is_video, predicted_class, confidence, reason } = entry;
  const preview = createButton(createThumbnail(entry, 240), (event) => (selectedFiles.size || event.shiftKey ? toggleSelection(file, event) : viewFile(file)), "preview");
  const toggle = Object.assign(createButton("", (event) => toggleSelection(file, event), "selectable"), { ariaLabel: `Select ${name}` });
  const badgeText = [is_video && "clip", split !== "train" && SPLIT_LABELS[split]].filter(Boolean).join(" · ");
  if (badgeText) preview.append(createElement("span", { className: "badge" }, badgeText));
  const node = createElement("div", { className: "tile" }, preview, toggle);
  if (predicted_class) {
    node.append(
      createActionButton(`It is ${formatSuggestion(entry)}`, () => dismissFiles("move", getSuggestionQuery(entry), [file]), "suggestion"),
      createElement("p", { className: "muted" }, `${Math.round(100 * confidence)}%${reason ? `, ${reason}` : ""}`),
    );
  }
  return Object.assign(node, { toggle });
}

function setPageStart(index) {
  [start, page] = [index, { ...page, files: [] }];
  selectedFiles.clear();
}

function renderSelection(category) {
  getElement("selection").hidden = !page.total;
  setText(getElement("select-all"), selectedFiles.size ? "Select none" : page.total > page.page_size ? "Select page" : "Select all");
  setText(getElement("selected"), selectedFiles.size ? `${selectedFiles.size} ✓` : "");
  for (const id of ["move", "set-split", "remove", "restore"]) setEnabled(getElement(id), selectedFiles.size > 0);
  getElement("set-split").hidden = !category.isClass;
  getElement("restore").hidden = category.name !== TRASH;
  getElement("remove").hidden = getElement("import-button").hidden = category.name === TRASH;
}

subscribe(() => {
  const category = getSelectedCategory();
  getElement("gallery").hidden = !category || category.name === REVIEW;
  if (getElement("gallery").hidden || state.tab !== "data") return;
  if (categoryKey !== `${state.dataset.directory}/${category.name}`) {
    [categoryKey, page] = [`${state.dataset.directory}/${category.name}`, EMPTY_PAGE];
    setPageStart(0);
  }
  // Behind the viewer, new thumbnails would only compete with its requests.
  if (!getElement("viewer").open) reloadPage([categoryKey, start, category.version, getSelectedModel().id], loadPage);

  setText(getElement("category-title"), category.label);
  const pendingText = page.pending_count ? ` The model has ${page.pending_count.toLocaleString()} still to look at.` : "";
  const emptyText = category.image_count + category.video_count ? "" : "Record images, or import photos and clips, or drop them here.";
  setText(getElement("category-description"), (CATEGORY_DESCRIPTIONS[category.name] ?? emptyText) + pendingText);
  getElement("tiles").classList.toggle("wide", category.name === UNLABELED);
  const getTileKey = ({ file, mtime, predicted_class, is_new_class, confidence }) => [file, mtime, predicted_class, is_new_class, confidence].join();
  renderKeyedList(getElement("tiles"), listShownFiles(), getTileKey, createTile, (node, { file }) => {
    node.toggle.ariaPressed = selectedFiles.has(file);
  });
  renderSelection(category);
  getElement("pages").hidden = page.total <= page.page_size;
  const end = Math.min(start + page.page_size, page.total);
  setText(getElement("range"), `${(start + 1).toLocaleString()} to ${end.toLocaleString()} of ${page.total.toLocaleString()}`);
  setEnabled(getElement("previous"), start > 0);
  setEnabled(getElement("next"), end < page.total);
});

async function editSelection(path, chooseQuery = () => ({})) {
  const files = [...selectedFiles];
  const query = await chooseQuery();
  if (!(query && (await mutateDataset("POST", path, query, files)))) return;
  for (const file of files) selectedFiles.delete(file);
  notifyListeners();
}

getElement("select-all").onclick = () => {
  if (selectedFiles.size) selectedFiles.clear();
  else for (const { file } of listShownFiles()) selectedFiles.add(file);
  notifyListeners();
};
bindAction(getElement("move"), () => editSelection("move", async () => {
  const targets = [...state.dataset.classes, { name: UNLABELED, label: "Unlabelled" }].filter(({ name }) => name !== getSelectedCategory().name);
  const target = await promptChoice("Move to", targets);
  return target && getClassQuery(target);
}));
bindAction(getElement("set-split"), () => editSelection("split", async () => {
  const choice = await promptChoice("Use the selected images for", Object.entries(SPLIT_LABELS).map(([split, label]) => ({ split, label })));
  return choice && { split: choice.split };
}));
for (const id of ["remove", "restore"]) bindAction(getElement(id), () => editSelection(id));
getElement("gallery").onkeydown = ({ key }) => {
  if (key === "Delete" && !getElement("remove").hidden) getElement("remove").click();
};
for (const [id, direction] of [["previous", -1], ["next", 1]]) {
  bindAction(getElement(id), () => {
    setPageStart(start + direction * page.page_size);
    getElement("category-title").focus();
    notifyListeners();
  });
}
