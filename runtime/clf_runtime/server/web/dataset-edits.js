// Requests that edit the dataset. They run one at a time, in the order of the user's actions.

import { sendRequest } from "./api.js";
import { DOUBLE_CLICK_MS } from "./controls.js";
import { showMessage, sleep } from "./dom.js";
import { getSelectedView, notifyListeners, refreshDataset } from "./store.js";

export const editCounts = { started: 0, finished: 0 };

let queueTail = Promise.resolve();
/** Maps the identifier of a file that leaves its list to the time at which its edit finished. */
const dismissalTimes = new Map();

/** `runEdit` receives a `sendRequest` for the view that is selected now. Resolves to its result, or to null after showing its error. */
export function enqueueEdit(runEdit) {
  const view = getSelectedView()?.name;
  const sendEdit = (method, path, query, body) => sendRequest(method, path, { view, ...query }, { body, priority: "high" });
  editCounts.started += 1;
  queueTail = queueTail.then(() => runEdit(sendEdit)).catch((error) => showMessage(error) ?? null).finally(() => {
    editCounts.finished += 1;
  });
  return queueTail.then(async (response) => {
    if (editCounts.started === editCounts.finished) await refreshDataset();
    return response;
  });
}

export const mutateDataset = (method, path, query, body) => enqueueEdit((sendEdit) => sendEdit(method, `collect/${path}`, query, body));

/** Edit `files`, and hide their tiles without waiting for the server, so that the next click meets the next tile. */
export async function dismissFiles(path, query, files) {
  let finishTime = Infinity;
  const setFinishTime = (time) => {
    finishTime = time;
    for (const file of files.filter((item) => dismissalTimes.has(item))) dismissalTimes.set(file, time);
  };
  const doubleClickEnd = sleep(DOUBLE_CLICK_MS);
  const response = enqueueEdit(async (sendEdit) => {
    try {
      return await sendEdit("POST", `collect/${path}`, query, files);
    } finally {
      await doubleClickEnd;
      setFinishTime(performance.now());
    }
  });
  await doubleClickEnd;
  for (const file of files) dismissalTimes.set(file, finishTime);
  notifyListeners();
  await response;
}

/** Whether a list that was requested at `requestTime` may still include `file` after its edit. */
export const isDismissed = (file, requestTime) => dismissalTimes.get(file) >= requestTime;

/** The query that moves a file to the class that the model suggests. With no `revision`, the server creates the class. */
export const getSuggestionQuery = ({ predicted_class, is_new_class, revision }) => ({ name: predicted_class, revision: is_new_class ? null : revision });
