// Requests to the server.

const QUICK_TIMEOUT_MS = 30_000;
const SLOW_TIMEOUT_MS = 600_000;

// An error has the `status` of the answer, or none if there was no answer.
export async function ask(path, { method = "GET", headers, body, isSlow = method !== "GET" } = {}) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`/console/${path}`, {
    method,
    headers: {
      ...headers,
      ...(token && { Authorization: `Bearer ${token}` }),
      ...(body && { "Content-Type": "application/json" }),
    },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(isSlow ? SLOW_TIMEOUT_MS : QUICK_TIMEOUT_MS),
  }).catch(() => Promise.reject(new Error("The server does not answer.")));
  const answer = await response.json().catch(() => ({}));
  if (response.ok) return answer;
  const message = answer.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

// A name can pass to another machine, so a request about one also gives its id.
export function askAbout({ machine, machine_id }, path, { query = {}, ...options } = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  const headers = { "Firecell-Machine-Id": machine_id };
  return ask(`machines/${machine}${path}${given.size ? `?${given}` : ""}`, { ...options, headers });
}
