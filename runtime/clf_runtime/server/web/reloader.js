// A server response that is reloaded whenever its cache key changes.

import { editCounts } from "./dataset-edits.js";
import { notifyListeners, state } from "./store.js";

/**
 * Returns a function for each render to call with a `cacheKey` and a `load` function, which runs at most once at a time.
 * `load` receives the time of its request, and resolves to false if it must run again.
 */
export function createReloader() {
  let loadedKey = null;
  let isLoading = false;
  return async (cacheKey, load) => {
    const key = JSON.stringify([cacheKey, state.dataset.directory, state.dataset.revision, editCounts.finished]);
    if (isLoading || key === loadedKey || state.connection !== "connected") return;
    isLoading = true;
    try {
      loadedKey = (await load(performance.now())) === false ? null : key;
    } catch {
      return; // The next render tries again.
    } finally {
      isLoading = false;
    }
    notifyListeners();
  };
}
