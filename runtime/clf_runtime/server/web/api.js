// Requests to the server.

const NO_RESPONSE_MESSAGE = "The server is not answering.";

export const generateId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

// The client identifier, which owns an undo history.
localStorage.browser ??= generateId();

export class ApiError extends Error {
  constructor(message, status) {
    super(message[0].toUpperCase() + message.slice(1));
    this.status = status;
  }
}

export function buildUrl(path, query = {}) {
  const parameters = Object.entries(query).filter(([, value]) => value !== null && value !== undefined);
  return `${path}?${new URLSearchParams(parameters)}`;
}

/** Resolves to the response's JSON or blob. An array `body` is sent as JSON. */
export async function sendRequest(method, path, query = {}, { body, timeoutMs, priority = "auto" } = {}) {
  const isList = Array.isArray(body);
  let response;
  let content;
  try {
    response = await fetch(buildUrl(path, { ...query, browser: localStorage.browser }), {
      method,
      body: isList ? JSON.stringify(body) : body,
      headers: isList ? { "Content-Type": "application/json" } : {},
      priority,
      signal: timeoutMs ? AbortSignal.timeout(timeoutMs) : null,
    });
    const isJson = response.status !== 204 && response.headers.get("Content-Type")?.includes("json");
    content = await (isJson ? response.json() : response.blob());
  } catch {
    throw new ApiError(NO_RESPONSE_MESSAGE, 0);
  }
  if (!response.ok) throw new ApiError(content.error ?? `The server failed (${response.status}).`, response.status);
  return content;
}
