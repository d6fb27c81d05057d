// The files of a drop, including those inside dropped directories.

const SYSTEM_NAME = /^(\..*|__macosx|@eadir|thumbs\.db|desktop\.ini)$/i;

const callAsync = (method) => new Promise((resolve, reject) => method(resolve, reject));

async function listDirectoryFiles(directory) {
  const reader = directory.createReader();
  const entries = [];
  for (;;) {
    const batch = await callAsync(reader.readEntries.bind(reader)); // At most 100 entries.
    if (!batch.length) break;
    entries.push(...batch);
  }
  const visibleEntries = entries.filter(({ name }) => !SYSTEM_NAME.test(name)).sort((a, b) => a.name.localeCompare(b.name, undefined, { numeric: true }));
  const files = await Promise.all(visibleEntries.map((entry) => (entry.isDirectory ? listDirectoryFiles(entry) : callAsync(entry.file.bind(entry)))));
  return files.flat();
}

/** Must be called during the drop event, after which `dataTransfer` is empty. */
export async function listDroppedFiles(dataTransfer) {
  const items = [...dataTransfer.items].filter(({ kind }) => kind === "file");
  const files = items.map((item) => (item.webkitGetAsEntry()?.isDirectory ? listDirectoryFiles(item.webkitGetAsEntry()) : item.getAsFile()));
  return (await Promise.all(files)).flat();
}
