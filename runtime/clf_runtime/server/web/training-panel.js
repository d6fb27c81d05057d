// The Train tab: the training job, and the active model's metrics.

import { buildUrl } from "./api.js";
import { bindAction, bindSubmit, setEnabled } from "./controls.js";
import { promptConfirmation } from "./dialogs.js";
import { getElement, formatCount, createElement, renderKeyedList, setText } from "./dom.js";
import { renderModelList } from "./model-list.js";
import { sendViewRequest, notifyListeners, getSelectedModel, getSelectedView, isCollecting, subscribe, startPolling, state } from "./store.js";
import { getTrainingPlan, renderTrainingPlan } from "./training-plan.js";

const TRAINING_POLL_MS = 700;
const COMPARISON_PHRASES = { better: "Better than", worse: "Worse than", "too close to tell": "Too close to tell from", mixed: "Better in part and worse in part than" };
/** The rest of a failed download's message is advice for the command line. */
const DOWNLOAD_ADVICE = /; or download them from .*/;

let training = null;

async function refreshTraining() {
  training = await sendViewRequest("GET", "train");
  notifyListeners();
}

function describeJob({ state: outcome, stage, seconds, lines }) {
  const duration = seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
  const modelNote = getSelectedModel().file ? " The model that was live still is." : "";
  if (outcome === "running") return `${stage}… ${duration}`;
  if (outcome === "done") return `Trained in ${duration}.`;
  if (outcome === "cancelled") return `Cancelled.${modelNote}`;
  const cause = lines.findLast((line) => line.startsWith("error: "))?.slice("error: ".length) ?? lines.at(-1);
  return `Training failed: ${cause?.replace(DOWNLOAD_ADVICE, "; or train on another computer, as described below")}.${modelNote}`;
}

function describeComparison(comparison) {
  if (!comparison) return "";
  const { pictures, new_right, old_right, new_wrong, old_wrong, verdict } = comparison;
  if (!pictures) return "It cannot be compared with the model that it replaced: no held-out image suits both.";
  const wrongCounts = new_wrong === undefined ? "" : ` and ${new_wrong} wrong against ${old_wrong},`;
  return `${COMPARISON_PHRASES[verdict]} the model that it replaced: ${new_right} correct against ${old_right},${wrongCounts} of ${formatCount(pictures, "image")} that neither has trained on.`;
}

function renderJob({ can_train, is_busy, job, commands, remote_commands }) {
  const classes = state.dataset?.classes ?? [];
  renderTrainingPlan(classes, is_busy);
  getElement("training-form").hidden = getElement("local-commands").hidden = !can_train;
  getElement("no-training").hidden = can_train;
  if (!can_train) getElement("remote-training").open = true;
  setText(getElement("remote-commands"), remote_commands.join("\n"));
  setEnabled(getElement("start-training"), !is_busy && getTrainingPlan(classes).canTrain);
  getElement("cancel").hidden = !is_busy;
  getElement("zip").href = buildUrl("collect/pictures.zip", { view: getSelectedView()?.name });
  setText(getElement("commands"), commands.join("\n"));
  getElement("training-job").hidden = !job;
  if (!job) return;
  setText(getElement("stage-name"), describeJob(job));
  getElement("stage-name").className = job.state === "failed" ? "error" : "";
  getElement("progress").hidden = job.state !== "running";
  if (job.progress === null) getElement("progress").removeAttribute("value");
  else getElement("progress").value = job.progress;
  setText(getElement("log-lines"), job.lines.join("\n"));
}

function renderModel({ metrics }) {
  const { file, id } = getSelectedModel();
  setText(getElement("active-model"), file ? `${file} · ${id}` : "There is no model yet.");
  setText(getElement("accuracy"), metrics?.headline ?? "");
  setText(getElement("comparison"), describeComparison(metrics?.comparison));
  getElement("comparison").className = metrics?.comparison?.verdict === "worse" ? "error" : "";
  renderKeyedList(getElement("next-steps"), metrics?.next_steps ?? [], (step) => step, (step) => createElement("li", {}, step));
  getElement("report").hidden = !metrics;
  getElement("report").href = buildUrl("train/report", { view: getSelectedView()?.name });
}

subscribe(() => {
  setText(getElement("tab-train"), training?.is_busy ? "Training…" : "Train");
  if (!training) return setEnabled(getElement("start-training"), false);
  renderJob(training);
  renderModel(training);
  renderModelList(training.is_busy);
});

bindSubmit(getElement("training-form"), async () => {
  const { warnings, isAnomaly } = getTrainingPlan(state.dataset.classes);
  if (warnings.length && !(await promptConfirmation(warnings.join(" "), "Train anyway"))) return;
  await sendViewRequest("POST", "train", { effort: isAnomaly ? "thorough" : new FormData(getElement("training-form")).get("mode") });
  await refreshTraining();
});
bindAction(getElement("cancel"), async () => {
  await sendViewRequest("DELETE", "train");
  await refreshTraining();
  getElement("start-training").focus();
});
startPolling(TRAINING_POLL_MS, async () => isCollecting() && state.connection === "connected" && (state.tab === "train" || !training || training.is_busy) && refreshTraining());
