/* The worklist page: polling, the selection for a comparison, and drag and drop. */

const POLL_INTERVAL_MS = 700;
const DRAG_TIMEOUT_MS = 1500; // A browser repeats dragover more often than this.
const rowsById = new Map();
let revision = 0;
let lastRefresh = Promise.resolve();
let lastDragTime = -Infinity;
let selectedIds = []; // at most two, the earlier scan first

/** Return the order of two rows by study date and time, or 0 if these do not determine it. */
function compareStudyTimes(first, second) {
  const compareField = (key) => (first[key] && second[key] ? first[key].localeCompare(second[key]) : 0);
  return first.studyDate && second.studyDate ? compareField("studyDate") || compareField("studyTime") : 0;
}

function toggleSelection({ target: { value: scanId } }) {
  selectedIds = selectedIds.includes(scanId)
    ? selectedIds.filter((id) => id !== scanId)
    : [...selectedIds.slice(-1), scanId];
  selectedIds.sort((...ids) => {
    const [first, second] = ids.map((id) => rowsById.get(id));
    return compareStudyTimes(first, second) || first.receivedTime - second.receivedTime;
  });
  renderSelection();
}

function describeSelection(earlier, later) {
  const describeRow = ({ name, studyDate, receivedTime }) =>
    `${name} (${studyDate ?? `no study date, received ${formatTime(receivedTime)}`})`;
  if (!later) return `Select another scan to compare with ${describeRow(earlier)}.`;
  const warning = compareStudyTimes(earlier, later)
    ? "" : " The study dates give no order, so the scans are ordered by arrival unless you swap them. Check the order.";
  return `Earlier: ${describeRow(earlier)} → Later: ${describeRow(later)}.${warning}`;
}

function renderSelection() {
  selectedIds = selectedIds.filter((id) => rowsById.get(id)?.hasResult);
  for (const checkbox of document.querySelectorAll("[name=compare]")) {
    checkbox.checked = selectedIds.includes(checkbox.value);
  }
  const [earlier, later] = selectedIds.map((id) => rowsById.get(id));
  getElement("selection").hidden = !earlier;
  getElement("compare").hidden = getElement("swap").hidden = !later;
  getElement("compare").href = `/comparisons/${selectedIds.join("/")}`;
  const text = earlier ? describeSelection(earlier, later) : "";
  if (getElement("selection-text").textContent !== text) getElement("selection-text").textContent = text;
}

async function fetchChanges(since) {
  const changes = await (await callApi(`/rows?since=${since}`)).json();
  // A drop is lost if its target is removed from the document, so rows stay fixed during a drag.
  if (performance.now() - lastDragTime < DRAG_TIMEOUT_MS) return;
  const previous = new Map(rowsById);
  if (since === 0) rowsById.clear();
  for (const row of changes.rows) {
    const isUnchanged = JSON.stringify(row) === JSON.stringify(previous.get(row.id));
    rowsById.set(row.id, isUnchanged ? previous.get(row.id) : row);
  }
  if (rowsById.size !== changes.count) return fetchChanges(0); // A scan was deleted.
  revision = changes.revision;
  if (changes.rows.length || since === 0) {
    table.setRows([...rowsById.values()]);
    renderSelection();
  }
}

/** Update the table. Calls are serialized, so that an older response cannot replace a newer one. */
function refreshRows() {
  const showStatus = (message) => { getElement("connection-error").textContent = message; };
  lastRefresh = lastRefresh.then(() => fetchChanges(revision)).then(
    () => showStatus(""),
    () => showStatus("The server does not respond, so this list may be out of date."));
  return lastRefresh;
}

async function pollRows() {
  await refreshRows();
  setTimeout(pollRows, POLL_INTERVAL_MS);
}

async function signOut() {
  await fetchWithSession("/session", "DELETE").catch(() => {});
  localStorage.removeItem(SESSION_STORAGE_KEY);
  location.replace("/");
}

function handleDrag(event) {
  event.preventDefault();
  const isDragging = event.type === "dragenter" || event.type === "dragover";
  if (event.type !== "dragleave") lastDragTime = isDragging ? performance.now() : -Infinity;
  getElement("drop-zone").classList.toggle("active", isDragging);
  if (event.type === "drop") uploadQueue.addDataTransfer(event.dataTransfer);
}

const table = new LiveTable({
  stateLabels,
  columns: [
    { label: "Urgency", getSortKey: (row) => Object.keys(stateLabels).indexOf(row.state) },
    { label: "Patient", getSortKey: (row) => row.name },
    { label: "Received", getSortKey: (row) => row.receivedTime, sortShortcut: "Newest" },
    ...resultColumns.map(({ key, label, digits, meterMax, order }) => ({
      label,
      isNumeric: digits !== undefined,
      sortShortcut: meterMax && "Most affected",
      getSortKey: ({ values }) => (order && values[key] ? order.indexOf(values[key]) : values[key]),
    })),
  ],
  renderRow(row, previous) {
    const element = createRow(row, previous, { onSelect: toggleSelection, onChange: refreshRows });
    const checkbox = element.querySelector("[name=compare]");
    if (checkbox) checkbox.checked = selectedIds.includes(row.id);
    return element;
  },
});
const uploadQueue = new UploadQueue(getElement("uploads"), { maxBytes: maxUploadBytes, onStored: refreshRows });

getElement("file-input").onchange = getElement("directory-input").onchange = ({ target }) => {
  uploadQueue.addFiles([...target.files].map((file) => ({ path: file.webkitRelativePath || file.name, file })));
  target.value = "";
};
for (const type of ["dragenter", "dragover", "dragleave", "drop"]) document.addEventListener(type, handleDrag);
getElement("swap").onclick = () => { selectedIds.reverse(); renderSelection(); };
getElement("clear-selection").onclick = () => {
  selectedIds = [];
  renderSelection();
  getElement("search").focus({ preventScroll: true });
};
getElement("sign-out").onclick = signOut;
pollRows();
