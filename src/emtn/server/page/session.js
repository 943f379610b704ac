/* Authenticated requests, for every page. sessions.py describes sessions and tickets. */

const SESSION_STORAGE_KEY = "emtn-session";
const getElement = (id) => document.getElementById(id);
const readPageData = () => JSON.parse(getElement("data").textContent);
const getAuthorization = () => `Session ${localStorage.getItem(SESSION_STORAGE_KEY)}`;

/** Send a request with the session key, and return the response whatever its status. */
function fetchWithSession(url, method = "GET") {
  return fetch(url, { method, headers: { Authorization: getAuthorization() } });
}

/** Return a successful response, or throw its error. An ended session reloads the page. */
async function callApi(url, method = "GET") {
  const response = await fetchWithSession(url, method);
  if (response.ok) return response;
  if (response.status === 401) location.reload();
  throw new Error((await response.json().catch(() => ({}))).detail ?? response.statusText);
}

/** Return `address` with a single-use ticket, or null if there is no active session. */
async function addTicket(address) {
  const url = new URL(address, location.href);
  const query = new URLSearchParams({ path: url.pathname });
  const response = await fetchWithSession(`/tickets?${query}`, "POST");
  if (!response.ok) return null;
  url.searchParams.set("ticket", (await response.json()).ticket);
  return url;
}

/** Remove a query parameter from the address bar, and return its value or null. */
function removeQueryParameter(name) {
  const url = new URL(location.href);
  const value = url.searchParams.get(name);
  url.searchParams.delete(name);
  history.replaceState(null, "", url);
  return value;
}

removeQueryParameter("ticket");
// Signing in or out in one tab applies to the others.
addEventListener("storage", ({ key }) => key === SESSION_STORAGE_KEY && location.reload());
// A page in the back-forward cache may predate a sign-out.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
