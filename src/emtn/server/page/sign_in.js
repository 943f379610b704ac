/* Served in place of any page that is requested without credentials. */

const TOKEN_ADVICE = "Unless the server has a fixed token, it prints a new one each time it starts.";

/** Return the token in a pasted address, startup line or `EMTN_TOKEN=` assignment. */
function extractToken(text) {
  const match = text.match(/https?:\/\/\S*[?&]token=([^\s&#]+)/) ?? text.match(/EMTN_TOKEN=(\S+)/);
  return (match?.[1] ?? text).trim();
}

/** Exchange `token` for a session key. Return false if it is not the server's token. */
async function createSession(token) {
  if (!/^[!-~]+$/.test(token)) return false;
  const headers = { Authorization: `Bearer ${token}` };
  const response = await fetch("/session", { method: "POST", headers });
  if (response.status === 401) return false;
  if (!response.ok) throw new Error((await response.json()).detail);
  localStorage.setItem(SESSION_STORAGE_KEY, (await response.json()).key);
  return true;
}

function showForm(message) {
  getElement("sign-in").hidden = false;
  getElement("message").textContent = message;
  getElement("token").focus();
}

/** Load the requested page, using `token` if it is valid and otherwise the existing session. */
async function signIn(token, failureMessage) {
  try {
    if (token !== null) await createSession(token);
    const url = await addTicket(location.href);
    if (url) location.replace(url);
    else showForm(failureMessage);
  } catch (error) {
    showForm(`Signing in failed: ${error.message}.`);
  }
}

function describeMissingSession(addressToken) {
  if (addressToken !== null) return `The token in this address is no longer valid. ${TOKEN_ADVICE}`;
  if (localStorage.getItem(SESSION_STORAGE_KEY) === null) return "";
  const cause = `the token has changed, or you were away for ${readPageData().idleTimeoutHours} hours`;
  return `Your session has ended: ${cause}. ${TOKEN_ADVICE}`;
}

getElement("sign-in").onsubmit = (event) => {
  event.preventDefault();
  signIn(extractToken(getElement("token").value), `That is not this server's token. ${TOKEN_ADVICE}`);
};
const addressToken = removeQueryParameter("token");
signIn(addressToken, describeMissingSession(addressToken));
