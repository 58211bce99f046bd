// A job's outputs and last commit, as trees that load a level at a time.

import { address, get } from "./api.js";
import { element, fill, link, part } from "./dom.js";
import { size } from "./format.js";

// Milliseconds between listings. They grow once the job has ended, as only its commit may yet move.
const INTERVAL = 10000;
const TYPING_PAUSE = 300;

let listed = { job: null, state: null, at: 0, pause: 0 };
// The folders that the person has opened, which stay open when a new commit replaces the tree.
const opened = new Set();

const note = (text) => element("p", "muted", text);

function archiveLink(label, name, { query, mayDownload }, isServed) {
  if (!mayDownload || !isServed) return null;
  const node = link(label, address("archive", { ...query, name }), { download: "" });
  node.className = "action";
  node.title = "As a .tar.gz archive";
  return node;
}

function fileRow({ name, size: bytes, is_served }, label, { query, mayDownload }) {
  const href = address("output", { ...query, name });
  const shown = mayDownload && is_served ? link(label, href, { download: "" }) : label;
  return element("div", "row", shown, element("span", "amount muted", size(bytes)));
}

function folderRow({ name, is_served }, label, tree) {
  const download = archiveLink("Download", name, tree, is_served);
  if (download) download.ariaLabel = `Download ${name}`;
  const inside = element("div", "level");
  const node = element("details", "", element("summary", "row", label, download), inside);
  const key = `${tree.query.commit} ${name}`;
  node.addEventListener("toggle", async () => {
    if (!node.open) return opened.delete(key);
    opened.add(key);
    inside.replaceChildren(note("Loading…"));
    inside.replaceChildren(...level(await read(name, tree), name, tree));
  });
  node.open = opened.has(key);
  return node;
}

const read = (prefix, { query }) =>
  get("folder", { ...query, prefix }).catch((error) => ({ children: [], problem: error.message }));

function rows({ children, has_more, problem }, folder, tree) {
  if (!children.length) return [note(problem ?? "No files.")];
  const row = (child) => {
    const label = element("code", "", child.name.slice(folder.length));
    return (child.name.endsWith("/") ? folderRow : fileRow)(child, label, tree);
  };
  const cut = `Only the first ${children.length} are listed. An archive has them all.`;
  const isPartial = tree.mayDownload && children.some(({ is_served }) => !is_served);
  return [
    has_more && note(tree.mayDownload ? cut : `Only the first ${children.length} are listed.`),
    ...children.map(row),
    isPartial && note("What has no link is not this job's, was replaced, or is out of Airflow's reach."),
  ].filter(Boolean);
}

function level(listing, folder, tree) {
  const list = element("div", "", ...rows(listing, folder, tree));
  if (!listing.has_more) return [list];
  const label = "Names that start with";
  const filter = Object.assign(element("input"), { placeholder: `${label}…`, ariaLabel: label });
  filter.addEventListener("input", async () => {
    const typed = filter.value;
    await new Promise((resolve) => setTimeout(resolve, TYPING_PAUSE));
    const found = typed === filter.value && (await read(folder + typed, tree));
    if (found && typed === filter.value) list.replaceChildren(...rows(found, folder, tree));
  });
  return [filter, list];
}

function section(title, listing, tree) {
  const download = archiveLink("Download all", "", tree, listing.is_served);
  return [
    element("div", "titled", element("h2", "", title), download),
    listing.uri && element("p", "muted", element("code", "", listing.uri)),
    listing.note && note(listing.note),
    listing.children && element("div", "tree", ...level(listing, "", tree)),
  ];
}

function draw({ outputs, commit }, { job, try_number, download_refusal }) {
  const tree = (isCommit) => ({
    query: { try_number, commit: isCommit },
    mayDownload: !download_refusal,
  });
  const own = outputs ?? { uri: job.output_uri, note: "They are listed when the job ends." };
  const hasFiles = outputs?.children?.length || commit;
  fill(part("outputs"), [own, tree(false), Boolean(hasFiles)], () => [
    ...section("Outputs", own, tree(false)),
    hasFiles && download_refusal && note(download_refusal),
  ]);
  fill(part("commit"), [commit, tree(true)], () =>
    commit ? section("Last commit", commit, tree(true)) : [],
  );
}

export async function refreshFiles(view) {
  const { job, try_number } = view;
  const shown = `${job.id} ${try_number}`;
  const isSame = shown === listed.job && job.state === listed.state;
  if (isSame && (job.state === "success" || Date.now() < listed.at + listed.pause)) return;
  const pause = isSame && !view.is_live ? 2 * listed.pause : INTERVAL;
  if (shown !== listed.job) {
    opened.clear();
    draw({ outputs: { note: "Loading…" } }, view);
  }
  listed = { job: shown, state: null, at: Date.now(), pause };
  try {
    draw(await get("files", { try_number }), view);
    listed.state = job.state;
  } catch (error) {
    draw({ outputs: { note: `They cannot be listed for now. ${error.message}` } }, view);
  }
}
