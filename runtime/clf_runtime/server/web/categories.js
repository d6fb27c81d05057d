// The categories of the Data tab: each class, unlabeled images, review items and the trash.

import { buildUrl } from "./api.js";
import { createElement } from "./dom.js";
import { getSelectedView, getSelection, state } from "./store.js";

export const UNLABELED = "_unlabelled";
export const TRASH = ".bin";
export const REVIEW = ".review";
export const SPLIT_LABELS = { train: "training", val: "validation", test: "test" };

export function listCategories() {
  if (!state.dataset) return [];
  const { classes, unlabeled, trash } = state.dataset;
  return [
    ...classes.map((item) => ({ ...item, isClass: true })),
    { ...unlabeled, name: UNLABELED, label: "Unlabelled" },
    { name: REVIEW, label: "To check" },
    { ...trash, name: TRASH, label: "Bin" },
  ];
}

/** Undefined if the selected class has been removed, since no other class must get the next action. */
export const getSelectedCategory = () => listCategories().find(({ name }) => name === getSelection("category"));

/** The dataset's classes, and those of the model that have no directory yet, which have no `revision`. */
export function listClassChoices() {
  const { classes = [], missing_classes = [] } = state.dataset ?? {};
  return [...classes, ...missing_classes.map((name) => ({ name, label: name, image_count: 0, video_count: 0 }))];
}

export const getClassQuery = ({ name, revision }) => ({ name, revision });
export const getClassLabel = (name) => listCategories().find((item) => item.name === name)?.label ?? name;
export const formatSuggestion = ({ predicted_class, is_new_class }) => getClassLabel(predicted_class) + (is_new_class ? " (new class)" : "");
export const getThumbnailUrl = ({ file, mtime }, size) => buildUrl("collect/picture", { view: getSelectedView()?.name, file, mtime, size });

export const createThumbnail = (entry, size) =>
  createElement("img", { loading: "lazy", fetchPriority: "low", src: getThumbnailUrl(entry, size), alt: entry.name, title: entry.name, draggable: false });
