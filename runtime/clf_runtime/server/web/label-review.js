// Review of the label issues and audit issues that the last training run reported.

import { createActionButton } from "./controls.js";
import { dismissFiles, getSuggestionQuery, isDismissed } from "./dataset-edits.js";
import { promptChoice } from "./dialogs.js";
import { getElement, createButton, createElement, renderKeyedList, setText } from "./dom.js";
import { createThumbnail, formatSuggestion, getClassLabel, getClassQuery, getSelectedCategory, REVIEW, SPLIT_LABELS } from "./categories.js";
import { createReloader } from "./reloader.js";
import { sendViewRequest, getSelectedModel, subscribe, state } from "./store.js";
import { openViewer } from "./viewer.js";
import { createFileItem } from "./viewer-items.js";

let review = { label_issue_count: 0, label_issues: [], audit_issues: [] };
const reloadReview = createReloader();

/** Lines of text are not counted, since only the next training can resolve most of them. */
export const countReviewItems = () => review.audit_issues.reduce((sum, { group_count }) => sum + group_count, review.label_issue_count);

const fetchReview = () => sendViewRequest("GET", "collect/review");
const isShown = ({ file }) => !isDismissed(file, review.requestTime);
const createRemoveButton = ({ file }) => createActionButton("Remove", () => dismissFiles("remove", {}, [file]), "danger");
const describeRemainder = (total, listed) => (total > listed.length ? `The first ${listed.length} of ${total.toLocaleString()} are shown.` : "");

function viewLabelIssue(file) {
  const issues = review.label_issues.filter(isShown);
  const createItem = (issue) => createFileItem(issue, true);
  async function loadMore(items) {
    const knownNames = new Set(items.map(({ initialName }) => initialName));
    return (await fetchReview()).label_issues.filter(({ name }) => !knownNames.has(name)).map(createItem);
  }
  openViewer(issues.map(createItem), issues.findIndex((issue) => issue.file === file), { loadMore, total: review.label_issue_count });
}

function createMoveButton({ file, class_name }) {
  return createActionButton("Other class…", async () => {
    const target = await promptChoice("Move to", state.dataset.classes.filter(({ name }) => name !== class_name));
    if (target) await dismissFiles("move", getClassQuery(target), [file]);
  });
}

function createLabelIssueTile(issue) {
  const { file, class_name } = issue;
  return createElement("div", { className: "tile" },
    createButton(createThumbnail(issue, 320), () => viewLabelIssue(file), "preview"),
    createActionButton(`Move to ${formatSuggestion(issue)}`, () => dismissFiles("move", getSuggestionQuery(issue), [file])),
    createActionButton(`Keep as ${getClassLabel(class_name)}`, () => dismissFiles("accept", {}, [file])),
    createMoveButton(issue),
    createRemoveButton(issue));
}

function createGroupTiles({ files, error }) {
  const tiles = files.map((entry, index) => {
    const viewFile = () => openViewer(files.map((item) => createFileItem(item)), index);
    const preview = error ? createElement("p", { className: "error" }, error) : createButton(createThumbnail(entry, 320), viewFile, "preview");
    const caption = createElement("p", { className: "muted" }, `${entry.name} · ${SPLIT_LABELS[entry.split]}`);
    return createElement("div", { className: "tile" }, preview, caption, error ? "" : createMoveButton(entry), createRemoveButton(entry));
  });
  const keepButton = createActionButton(files.length > 1 ? "Keep them all" : "Keep", () => dismissFiles("accept", {}, files.map(({ file }) => file)));
  return createElement("div", { className: "tiles wide group" }, ...tiles, createElement("div", { className: "tile" }, keepButton));
}

function createAuditSection({ title }) {
  const elements = { remainder: createElement("p", { className: "muted" }), lines: createElement("ul"), groups: createElement("div", { className: "stack" }) };
  return Object.assign(createElement("div", { className: "stack" }, createElement("h3", {}, title), ...Object.values(elements)), { elements });
}

function renderAuditSection({ elements }, { groups, group_count, lines, line_count }) {
  setText(elements.remainder, describeRemainder(group_count, groups) || describeRemainder(line_count, lines));
  renderKeyedList(elements.lines, lines, (line) => line, (line) => createElement("li", { className: "muted" }, line));
  renderKeyedList(elements.groups, groups.filter(({ files }) => files.every(isShown)), ({ files }) => files.map(({ file }) => file).join(), createGroupTiles);
}

subscribe(() => {
  getElement("review").hidden = getSelectedCategory()?.name !== REVIEW;
  if (state.tab !== "data" || !state.dataset || getElement("viewer").open) return;
  const { classes, undo, redo } = state.dataset;
  reloadReview([classes, undo, redo, getSelectedModel().id], async (requestTime) => {
    review = { ...(await fetchReview()), requestTime };
  });
  if (getElement("review").hidden) return;
  const { label_issues, label_issue_count, audit_issues } = review;
  const description = label_issue_count ? `These labels may be wrong, the likeliest first. ${describeRemainder(label_issue_count, label_issues)}` : "";
  setText(getElement("review-description"), countReviewItems() ? description : "No image needs checking. Training lists doubtful labels and other findings here.");
  renderKeyedList(getElement("label-issues"), label_issues.filter(isShown), ({ file, predicted_class }) => [file, predicted_class].join(), createLabelIssueTile);
  renderKeyedList(getElement("audit-issues"), audit_issues, ({ title }) => title, createAuditSection, renderAuditSection);
});
