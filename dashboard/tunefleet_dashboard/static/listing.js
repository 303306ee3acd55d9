// The list of all sweeps, with what `tunefleet ls` shows.

const LISTING_LINK = "#list=all";
/** Adding up the sizes reads the store, so the list is asked for again only this often, or when a sweep changes. */
const LISTING_MILLISECONDS = 15_000;
/** Each is a key of the address, so that a filtered list can be reloaded or sent to someone. */
const LISTING_FILTERS = ["since", "owner", "tag"];
const listing = {
  sweeps: [],
  askedAt: -Infinity,
  askedFor: null,
  address: null,
  sortedBy: "Submitted",
  isDescending: true,
};

const isListingOpen = () => source.live && place.get("list") !== null;

const dateOf = (seconds) =>
  seconds == null ? "–" : new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

/** The mark of a sweep's state in a list, where "finished" alone would hide that runs have failed. */
function listedState(sweep) {
  if (sweep.state !== "finished" || !sweep.failed_runs) return stateMark(sweep.state);
  return stateMark("failed", sweep.failed_runs === sweep.runs ? "failed" : `${sweep.failed_runs} failed`);
}

const LISTING_COLUMNS = {
  Sweep: {
    key: (sweep) => sweep.name,
    cell: (sweep) => [
      element("a", { href: place.link(sweep) }, sweep.name),
      ...sweep.tags.map((tag) => element("span", { class: "tag" }, tag)),
    ],
  },
  Owner: { key: (sweep) => sweep.owner },
  Submitted: { key: (sweep) => sweep.submitted_at ?? 0, cell: (sweep) => dateOf(sweep.submitted_at) },
  State: { key: (sweep) => sweep.state, cell: (sweep) => [listedState(sweep), priorityTag(sweep)] },
  Runs: { key: (sweep) => sweep.runs, cell: (sweep) => number(sweep.runs), isNumber: true },
  Best: {
    key: (sweep) => sweep.best_score ?? Number.MAX_VALUE,
    cell: (sweep) => [number(sweep.best_score), element("small", {}, ` ${sweep.metric}`)],
  },
  "Device hours": {
    key: (sweep) => sweep.device_hours,
    cell: (sweep) => sweep.device_hours.toFixed(sweep.device_hours < 0.1 ? 4 : 2),
    isNumber: true,
  },
  Size: { key: (sweep) => sweep.bytes, cell: (sweep) => bytes(sweep.bytes), isNumber: true },
};

/** Offers "any" and the values, and keeps `chosen` even if no sweep has it. */
function offer(select, values, chosen) {
  const options = [...new Set([...values, chosen])].filter(Boolean).sort(compareValues);
  fill(select, options, () => [
    element("option", { value: "" }, "any"),
    ...options.map((value) => element("option", { value }, value)),
  ]);
  select.value = chosen;
}

const chosenFilters = () => LISTING_FILTERS.map((filter) => $(`list-${filter}`).value);

/** The filters are read from the address only when that has changed, so that an update never undoes a choice. */
function updateFilters() {
  const isNewAddress = listing.address !== location.hash;
  listing.address = location.hash;
  const [days, owner, tag] = isNewAddress ? LISTING_FILTERS.map((filter) => place.get(filter) ?? "") : chosenFilters();
  const owners = listing.sweeps.map((sweep) => sweep.owner);
  const tags = listing.sweeps.flatMap((sweep) => sweep.tags);
  $("list-since").value = [...$("list-since").options].some((option) => option.value === days) ? days : "";
  offer($("list-owner"), owners, owner);
  offer($("list-tag"), tags, tag);
}

function wantedSweeps() {
  const [days, owner, tag] = chosenFilters();
  const isRecent = (sweep) => sweep.submitted_at >= Date.now() / 1000 - days * 86_400;
  const { key } = LISTING_COLUMNS[listing.sortedBy];
  return listing.sweeps
    .filter((sweep) => (!days || isRecent(sweep)) && (!owner || sweep.owner === owner))
    .filter((sweep) => !tag || sweep.tags.includes(tag))
    .toSorted((one, other) => compareValues(key(one), key(other)) * (listing.isDescending ? -1 : 1));
}

function listingHeading([name, { isNumber }]) {
  const isSorted = listing.sortedBy === name;
  const onclick = () => {
    listing.isDescending = isSorted ? !listing.isDescending : Boolean(isNumber) || name === "Submitted";
    listing.sortedBy = name;
    drawListing();
  };
  const order = listing.isDescending ? "descending" : "ascending";
  const button = element("button", { onclick, "data-key": name }, name);
  return element("th", { class: isNumber && "number", "aria-sort": isSorted && order }, button);
}

function drawListing() {
  const sweeps = wantedSweeps();
  const total = (name) => sweeps.reduce((sum, sweep) => sum + sweep[name], 0);
  const costs = `${total("device_hours").toFixed(2)} device hours, ${bytes(total("bytes"))}`;
  $("list-total").textContent = `${sweeps.length} of ${listing.sweeps.length}, with ${costs}`;
  const columns = Object.entries(LISTING_COLUMNS);
  const cells = (sweep) =>
    columns.map(([, { key, cell = key, isNumber }]) => element("td", { class: isNumber && "number" }, cell(sweep)));
  fill($("list-table"), [sweeps, listing.sortedBy, listing.isDescending], () => [
    element("thead", {}, element("tr", {}, columns.map(listingHeading))),
    element(
      "tbody",
      {},
      sweeps.map((sweep) => element("tr", {}, cells(sweep))),
    ),
  ]);
}

async function updateListing(status) {
  $("listing").hidden = !isListingOpen();
  if (!isListingOpen()) {
    listing.askedFor = null;
    return;
  }
  const present = JSON.stringify(
    status.sweeps.map((each) => [each.id, each.name, isActive(each), each.priority, each.runs]),
  );
  if (present !== listing.askedFor || performance.now() - listing.askedAt > LISTING_MILLISECONDS) {
    Object.assign(listing, { sweeps: await source.listing(), askedAt: performance.now(), askedFor: present });
  }
  updateFilters();
  drawListing();
}

$("list-link").href = LISTING_LINK;
for (const filter of LISTING_FILTERS) {
  $(`list-${filter}`).addEventListener("change", (event) => {
    place.set(filter, event.target.value);
    listing.address = location.hash;
    drawListing();
  });
}
