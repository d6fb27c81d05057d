// What a training run would do with the dataset, which is stated before it starts.

import { SPLIT_LABELS } from "./categories.js";
import { createElement, formatCount, formatList, getElement, renderKeyedList, setText } from "./dom.js";
import { getSampleCountHint } from "./sample-count-hints.js";
import { getSelectedModel } from "./store.js";

const REPLACED_TASKS = { multi: "a multi-label model, which needs an annotation table and a terminal", anomaly: "an anomaly model, whose defect images belong in validation or test" };

const countSplit = (item, split) => item.split_counts[split] ?? 0;
const formatLabels = (classes) => formatList(classes.map(({ label }) => label));

/** The `warnings` need a confirmation. */
export function getTrainingPlan(classes) {
  const trained = classes.filter((item) => countSplit(item, "train"));
  const isAnomaly = trained.length === 1 && trained[0].is_normal;
  const canTrain = isAnomaly || trained.length > 1;
  // An anomaly model is tested on the other classes.
  const skipped = classes.filter((item) => !countSplit(item, "train") && !(isAnomaly && countSplit(item, "val") + countSplit(item, "test")));
  const unvalidated = trained.filter((item) => !countSplit(item, "val"));
  const hasValidation = unvalidated.length < trained.length;
  const replacedTask = canTrain && !isAnomaly && REPLACED_TASKS[getSelectedModel().task];
  const warnings = [
    replacedTask && `A single-label classifier will replace ${replacedTask}.`,
    skipped.length && `Left out, with no training images: ${formatLabels(skipped)}.`,
    skipped.length && isAnomaly && `With only ${trained[0].label}, this trains an anomaly model and not a classifier.`,
  ].filter(Boolean);
  const task = isAnomaly ? `an anomaly model on ${trained[0].label}` : `a classifier of ${formatCount(trained.length, "class", "classes")}`;
  const scope = hasValidation ? ` of ${formatLabels(unvalidated)}` : "";
  const validation = unvalidated.length ? ` Some training images${scope} are held out for validation. For a truer accuracy, record validation images on another day.` : "";
  return { canTrain, isAnomaly, warnings, summary: canTrain ? `This trains ${task}.${validation}` : "" };
}

export function renderTrainingPlan(classes, isTraining) {
  const { summary, warnings, isAnomaly } = getTrainingPlan(classes);
  setText(getElement("train-sample-count-hint"), getSampleCountHint(classes));
  setText(getElement("training-summary"), summary);
  renderKeyedList(getElement("training-warnings"), warnings, String, (warning) => createElement("li", {}, warning));
  getElement("training-modes").hidden = isAnomaly || isTraining;
  getElement("split-table").hidden = !classes.length;
  const rows = classes.map((item) => [item.label, ...Object.keys(SPLIT_LABELS).map((split) => countSplit(item, split).toLocaleString())]);
  const createRow = ([label, ...counts]) => createElement("tr", {}, createElement("th", { scope: "row" }, label), ...counts.map((count) => createElement("td", {}, count)));
  renderKeyedList(getElement("split-rows"), rows, JSON.stringify, createRow);
}
