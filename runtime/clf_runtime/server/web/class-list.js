// The list of classes on the Data tab, and renaming, merging and removing one.

import "./gallery.js";
import "./recording-list.js";
import { bindAction } from "./controls.js";
import { mutateDataset } from "./dataset-edits.js";
import { promptChoice, promptConfirmation, promptText } from "./dialogs.js";
import { getElement, createButton, formatCount, renderKeyedList, setText } from "./dom.js";
import { formatSampleCounts, getSampleCountHint } from "./sample-count-hints.js";
import { TRASH, getClassQuery, getSelectedCategory, listCategories, REVIEW } from "./categories.js";
import { bindNewClassForm, renderChipSelection } from "./frame-recorder.js";
import { countReviewItems } from "./label-review.js";
import { setSelection, subscribe, getSelection, state } from "./store.js";

let shownDirectory = null;

function renderChips(parent, categories) {
  const createChip = ({ name }) => createButton("", () => setSelection("category", name));
  renderKeyedList(parent, categories, ({ name }) => name, createChip, (chip, category) =>
    setText(chip, `${category.label} · ${category.name === REVIEW ? countReviewItems().toLocaleString() : formatSampleCounts(category)}`));
  renderChipSelection(parent, getSelection("category"));
}

subscribe(() => {
  if (!state.dataset || state.tab !== "data") return;
  const [selected, categories] = [getSelectedCategory(), listCategories()];
  if (shownDirectory !== state.dataset.directory) {
    shownDirectory = state.dataset.directory;
    if (!selected) return setSelection("category", categories[0].name);
  }
  renderChips(getElement("categories"), categories.filter(({ isClass }) => isClass));
  renderChips(getElement("other-categories"), categories.filter(({ isClass }) => !isClass));
  setText(getElement("data-sample-count-hint"), getSampleCountHint(state.dataset.classes));
  getElement("removed-class").hidden = Boolean(selected);
  if (!selected) return setText(getElement("removed-class"), `The class ${getSelection("category")} has been removed. Select another, or undo.`);
  for (const id of ["rename", "merge", "remove-class"]) getElement(id).hidden = !selected.isClass;
  getElement("merge").hidden ||= state.dataset.classes.length < 2;
  getElement("empty-trash").hidden = selected.name !== TRASH || !(selected.image_count + selected.video_count);
});

const renameClass = (category, to, merge) => to && mutateDataset("PATCH", "classes", { ...getClassQuery(category), to, merge });

bindAction(getElement("rename"), async () => {
  const category = getSelectedCategory();
  await renameClass(category, await promptText(`A new name for ${category.name}`, "Rename", category.name), false);
});
bindAction(getElement("merge"), async () => {
  const category = getSelectedCategory();
  const otherClasses = state.dataset.classes.filter((other) => other.name !== category.name);
  await renameClass(category, (await promptChoice(`Merge ${category.label} into`, otherClasses))?.name, true);
});
bindAction(getElement("remove-class"), async () => {
  if (await mutateDataset("DELETE", "classes", getClassQuery(getSelectedCategory()))) getElement("removed-class").focus();
});
bindAction(getElement("empty-trash"), async () => {
  const { image_count, video_count } = state.dataset.trash;
  if (await promptConfirmation(`Delete ${formatCount(image_count + video_count, "file")} for good? This cannot be undone.`, "Delete")) {
    await mutateDataset("DELETE", "bin");
    getElement("category-title").focus();
  }
});
bindNewClassForm(getElement("data-add-class-form"), getElement("data-class-name"));
