/* Uploads dropped or chosen files, one scan at a time. A scan is an array of { path, file }. */

const SELF_CONTAINED_FILE = /\.(zip|nii|nii\.gz|nrrd|mha)$/i;

/** Each directory, zip and volume is one scan. All other top-level files form one scan. */
function groupIntoScans(items) {
  const groups = Map.groupBy(items, ({ path }) => {
    const [first, second] = path.split("/");
    return second !== undefined || SELF_CONTAINED_FILE.test(first) ? first : "";
  });
  return [...groups.values()];
}

async function listFilesRecursively(entry) {
  if (entry.name.startsWith(".")) return [];
  if (entry.isFile) {
    return [{ path: entry.fullPath.slice(1), file: await new Promise(entry.file.bind(entry)) }];
  }
  const reader = entry.createReader();
  const items = [];
  // readEntries returns a directory in batches, the last of which is empty.
  for (let batch; (batch = await new Promise(reader.readEntries.bind(reader))).length; ) {
    items.push(...(await Promise.all(batch.map(listFilesRecursively))).flat());
  }
  return items;
}

class UploadQueue {
  #lastUpload = Promise.resolve();
  #pendingCount = 0;

  /** `list` shows progress and errors. The async `onStored` is called after each upload. */
  constructor(list, { maxBytes, onStored }) {
    Object.assign(this, { list, maxBytes, onStored });
    addEventListener("beforeunload", (event) => this.#pendingCount && event.preventDefault());
  }

  async addDataTransfer({ items }) {
    const dropped = [...items].filter(({ kind }) => kind === "file").map((item) => {
      const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
      return entry ? listFilesRecursively(entry) : [{ path: file.name, file }];
    });
    if (!dropped.length) return;
    try {
      this.addFiles((await Promise.all(dropped)).flat());
    } catch {
      this.#showError(this.#appendListItem("Dropped files"), "the browser cannot read all of them");
    }
  }

  addFiles(items) {
    if (!items.length) this.#showError(this.#appendListItem("Dropped folder"), "it contains no files");
    for (const scan of groupIntoScans(items)) {
      const suffix = scan.length > 1 ? ` (${formatCount(scan.length)} files)` : "";
      const listItem = this.#appendListItem(scan[0].path.split("/")[0] + suffix);
      this.#pendingCount += 1;
      this.#lastUpload = this.#lastUpload
        .then(() => this.#uploadScan(scan, listItem.querySelector("progress")))
        .then(
          () => this.onStored().then(() => listItem.remove()),
          (error) => this.#showError(listItem, error.message))
        .finally(() => { this.#pendingCount -= 1; });
    }
  }

  #appendListItem(name) {
    const progress = createElement("progress", { value: 0, ariaLabel: "Uploaded" });
    return this.list.appendChild(createElement("li", {}, createElement("b", {}, name), progress));
  }

  #showError(listItem, cause) {
    const dismiss = () => { listItem.remove(); getElement("file-input").focus(); };
    listItem.querySelector("progress").replaceWith(
      createElement("span", { className: "error" }, `Not uploaded: ${cause}.`),
      createButton("Dismiss", dismiss, { className: "link" }));
  }

  async #uploadScan(scan, progress) {
    if (scan.reduce((byteCount, { file }) => byteCount + file.size, 0) > this.maxBytes) {
      throw new Error(`it exceeds the limit of ${formatCount(this.maxBytes / 1e6)} MB`);
    }
    const body = new FormData();
    for (const { path, file } of scan) body.append("file", file, path);
    // fetch() does not report upload progress.
    const request = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    request.upload.onprogress = ({ loaded, total }) => { progress.value = loaded / (total || 1); };
    await new Promise((resolve) => {
      request.onloadend = resolve;
      request.open("POST", "/api/scans");
      request.setRequestHeader("Authorization", getAuthorization());
      request.send(body);
    });
    if (request.status === 401) throw new Error("your session has ended");
    if (request.status !== 200) throw new Error(request.response?.detail ?? "the connection was lost");
  }
}
