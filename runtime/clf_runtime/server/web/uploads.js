// Uploading a file, with retries while the server restarts.

import { sendRequest } from "./api.js";
import { sleep } from "./dom.js";
import { state } from "./store.js";

const RETRY_DELAY_MS = 1000;
const MAX_ATTEMPT_COUNT = 4;
/** No response, and an overloaded server or a proxy whose server is down. */
const RETRY_STATUSES = [0, 502, 503];

/** The request must be safe to repeat. Time without a connection uses up no attempt. */
export async function uploadFile(path, query, file) {
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw new Error("The file cannot be read.");
  });
  for (let attempt = 1; ; attempt += 1) {
    try {
      return await sendRequest("POST", path, query, { body: file });
    } catch (error) {
      if (!RETRY_STATUSES.includes(error.status) || attempt === MAX_ATTEMPT_COUNT) throw error;
    }
    do await sleep(RETRY_DELAY_MS);
    while (state.connection !== "connected");
  }
}
