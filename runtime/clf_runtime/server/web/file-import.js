// Importing images and videos into the selected category, as one undoable action.

import { generateId } from "./api.js";
import { createElement, getElement, formatCount, showMessage, setText } from "./dom.js";
import { TRASH, getClassLabel, getClassQuery, getSelectedCategory, REVIEW } from "./categories.js";
import { getSelectedView, refreshDataset } from "./store.js";
import { uploadFile } from "./uploads.js";

export async function importFiles(files) {
  const category = getSelectedCategory();
  if (!category || [TRASH, REVIEW].includes(category.name)) return showMessage(new Error("Choose a class to import into."));
  const query = { ...getClassQuery(category), view: getSelectedView()?.name, take: generateId() };
  const failures = [];
  const duplicates = [];
  for (const [index, file] of files.entries()) {
    showMessage(`Importing ${index + 1} of ${files.length}: ${file.name}`);
    try {
      const { duplicate_in } = await uploadFile("collect/import", { ...query, file: file.name }, file);
      if (duplicate_in) duplicates.push(`${file.name}: Already in ${getClassLabel(duplicate_in)}`);
    } catch (error) {
      failures.push(`${file.name}: ${error.message}`);
    }
  }
  const skippedLines = [...failures, ...duplicates];
  const summary = [
    `Imported ${formatCount(files.length - skippedLines.length, "file")} into ${category.label}.`,
    failures.length && `${failures.length} failed.`,
    duplicates.length && `Skipped ${formatCount(duplicates.length, "duplicate")}.`,
  ].filter(Boolean).join(" ");
  showMessage(summary);
  if (skippedLines.length) {
    setText(getElement("import-summary"), summary);
    getElement("import-failures").replaceChildren(...skippedLines.map((line) => createElement("li", {}, line)));
    getElement("import-result").hidden = false;
    getElement("import-result").scrollIntoView({ block: "nearest" });
  }
  refreshDataset();
}

getElement("import").onchange = ({ target }) => {
  importFiles([...target.files]);
  target.value = "";
};
getElement("dismiss-import").onclick = () => {
  getElement("import-result").hidden = true;
  getElement("category-title").focus();
};
