// The REST API. Paths are relative, so the console also works under a proxy's prefix.

// The token lasts as long as the tab, and is never a cookie, so no other page can ride on it.
export const session = {
  get token() { return sessionStorage.token ?? ""; },
  set token(value) { sessionStorage.token = value; },
  get namespace() { return sessionStorage.namespace ?? "public"; },
  set namespace(value) { sessionStorage.namespace = value; },
};

export async function call(method, path, { query = {}, body, seconds = 15 } = {}) {
  const given = Object.entries({ namespace: session.namespace, ...query }).filter(([, value]) => value != null);
  const response = await fetch(`v1/${path}?${new URLSearchParams(given)}`, {
    method,
    headers: session.token ? { Authorization: `Bearer ${session.token}` } : {},
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(seconds * 1000),
  });
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.message), { status: response.status });
  return answer;
}

export const get = (path, query) => call("GET", path, { query });
export const servicePath = (name) => `services/${encodeURIComponent(name)}`;
export const instancePath = (name, id) => `${servicePath(name)}/instances/${encodeURIComponent(id)}`;
