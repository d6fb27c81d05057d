// Recording frames into a class.

import { generateId } from "./api.js";
import { getClassQuery, listClassChoices } from "./categories.js";
import { bindSubmit, runAction } from "./controls.js";
import { mutateDataset } from "./dataset-edits.js";
import { getElement, createButton, renderKeyedList, sleep, showMessage, setText } from "./dom.js";
import { formatSampleCounts, getSampleCountHint } from "./sample-count-hints.js";
import { notifyListeners, sendViewRequest, setSelection, getSelectedView, isLive, subscribe, getSelection, refreshDataset, state } from "./store.js";

const RECORD_INTERVAL_MS = 100;
const MAX_TOGGLED_DURATION_MS = 10_000;
/** A click this soon after a release belongs to that press. */
const RELEASE_CLICK_MS = 300;

/** The running recording. It `isHeld` by a pointer or key, or else was started by a plain click. */
let recording = null;
let releaseTime = -Infinity;

/** Undefined if it has been removed, since another class must not get its frames. */
const getSelectedClass = () => state.dataset?.classes.find(({ name }) => name === getSelection("class"));

async function addClass(name) {
  const added = await mutateDataset("POST", "classes", { name });
  if (added) for (const key of ["class", "category"]) setSelection(key, added.name);
  return added;
}

export function bindNewClassForm(form, input) {
  bindSubmit(form, async () => {
    const className = input.value;
    if ((await addClass(className)) && input.value === className) input.value = "";
  });
}

/** Mark the chip whose key is `selectedKey`, and scroll a newly selected one into view within `parent`. */
export function renderChipSelection(parent, selectedKey) {
  for (const chip of parent.children) {
    const isSelected = chip.key === selectedKey;
    if (isSelected && parent.scrolledChip !== chip && parent.clientHeight) {
      const minScrollTop = chip.offsetTop + chip.offsetHeight - parent.clientHeight;
      Object.assign(parent, { scrolledChip: chip, scrollTop: Math.min(Math.max(parent.scrollTop, minScrollTop), chip.offsetTop) });
    }
    chip.ariaPressed = isSelected;
  }
}

function createClassChip({ name }) {
  const chip = createButton("", () => (state.dataset.missing_classes.includes(name) ? runAction(chip, () => addClass(name)) : setSelection("class", name)));
  return chip;
}

subscribe(() => {
  getElement("collect").hidden = !state.dataset || !getElement("roi-editor").hidden;
  if (!state.dataset) return;
  const [selected, chips] = [getSelectedClass(), listClassChoices()];
  renderKeyedList(getElement("classes"), chips, ({ name }) => name, createClassChip, (chip, item) => setText(chip, `${item.label} · ${formatSampleCounts(item)}`));
  renderChipSelection(getElement("classes"), selected?.name);
  getElement("record").disabled = !selected || !isLive(getSelectedView());
  getElement("record").classList.toggle("recording", Boolean(recording));
  const verb = recording && !recording.isHeld ? "Stop recording" : "Hold to record";
  setText(getElement("record"), selected ? `${verb} ${selected.label}` : `${chips.length ? "Choose" : "Add"} a class to record`);
  setText(getElement("sample-count-hint"), getSampleCountHint(state.dataset.classes));
});

async function startRecording(isHeld) {
  if (recording || getElement("record").disabled) return;
  const query = { ...getClassQuery(getSelectedClass()), split: getElement("record-split").value, view: getSelectedView().name, take: generateId() };
  const current = { isHeld, endTime: isHeld ? Infinity : performance.now() + MAX_TOGGLED_DURATION_MS };
  recording = current;
  notifyListeners();
  let isCounting = false;
  try {
    while (recording === current && performance.now() < current.endTime) {
      await Promise.all([sleep(RECORD_INTERVAL_MS), sendViewRequest("POST", "collect/frames", query)]);
      // Counting a large directory must not slow the recording.
      if (isCounting) continue;
      isCounting = true;
      refreshDataset().then(() => {
        isCounting = false;
      });
    }
  } catch (error) {
    showMessage(error);
  }
  if (recording === current) recording = null;
  refreshDataset();
}

function releaseRecording() {
  if (!recording?.isHeld) return;
  [recording, releaseTime] = [null, performance.now()];
  notifyListeners();
}

getElement("record").onpointerdown = (event) => event.button === 0 && startRecording(true);
getElement("record").onkeydown = (event) => {
  if (event.key !== " " && event.key !== "Enter") return;
  if (event.repeat) event.preventDefault();
  else startRecording(true);
};
// Screen readers and voice control send a click with no press, which starts or stops a recording.
getElement("record").onclick = () => {
  if (recording?.isHeld || performance.now() - releaseTime < RELEASE_CLICK_MS) return;
  if (!recording) return startRecording(false);
  recording = null;
  notifyListeners();
};
getElement("record").oncontextmenu = (event) => event.preventDefault();
for (const name of ["pointerup", "pointercancel", "keyup", "blur"]) addEventListener(name, releaseRecording);
bindNewClassForm(getElement("add-class-form"), getElement("class-name"));
