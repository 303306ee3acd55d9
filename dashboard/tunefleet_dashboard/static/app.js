// Logs in, lists the sweeps and workers, and keeps the page up to date.

let answeredAt, refreshing, refreshAgain, timer;

function activityOf(worker) {
  if (worker.run && worker.ranks) return `${worker.sweep}, run ${worker.run}, rank ${worker.rank} of ${worker.ranks}`;
  if (worker.run) return `${worker.sweep}, run ${worker.run}`;
  if (worker.set_aside) return `set aside: ${worker.set_aside}`;
  if (worker.pid && worker.waits_for) return `waits for ${worker.waits_for}`;
  return worker.pid ? "idle" : "starting";
}

const deviceOf = (worker) => (worker.slots > 1 ? `${worker.device}, 1 of ${worker.slots} slots` : worker.device);

function updateNavigation(status, open) {
  const link = (sweep) => {
    const attributes = { href: place.link(sweep), "data-key": sweep.id, "aria-current": sweep === open && "page" };
    return element("a", attributes, sweep.name, element("small", {}, listedState(sweep), priorityTag(sweep)));
  };
  const shown = status.sweeps.map((sweep) => [
    sweep.id,
    sweep.name,
    sweep.state,
    sweep.priority,
    sweep.runs,
    sweep.failed_runs,
  ]);
  fill($("sweeps"), [shown, open?.id], () => status.sweeps.map(link));
  $("list-link").ariaCurrent = isListingOpen() ? "page" : null;
  const workers = status.workers
    .toSorted((one, other) => compareWorkers(one.name, other.name))
    .map((each) => [each.name, deviceOf(each), activityOf(each)]);
  const entry = ([name, ...notes]) =>
    element(
      "div",
      { class: "worker" },
      name,
      notes.map((note) => element("small", {}, note)),
    );
  fill($("workers"), workers, () =>
    workers.length ? workers.map(entry) : element("div", { class: "worker muted" }, "None has joined."),
  );
}

/** The sweep that the address names. Its id counts before its name, which a new sweep may have taken. */
function chosenSweep(sweeps) {
  if (!source.live) return sweeps[0];
  if (isListingOpen()) return undefined;
  if (place.get("id")) return sweeps.find((sweep) => sweep.id === place.get("id"));
  if (place.get("sweep")) return sweeps.find((sweep) => sweep.name === place.get("sweep"));
  return sweeps.find(isActive) ?? sweeps[0];
}

function whyNoSweep(namesake) {
  const name = place.get("sweep");
  if (!name) return "There are no sweeps yet. Start one with: tunefleet submit SPEC";
  if (!place.get("id")) return `There is no sweep named ${name}.`;
  const link = namesake && element("a", { href: place.link(namesake) }, "Open the new sweep of that name.");
  return [`The sweep ${name} has been deleted. `, link];
}

async function update() {
  if (place.get("login")) await useTicket();
  const status = await source.status();
  const sweep = chosenSweep(status.sweeps);
  const namesake = status.sweeps.find((each) => each !== sweep && each.name === place.get("sweep"));
  if (sweep && namesake) {
    const link = element("a", { href: place.link(namesake) }, `Open the new ${namesake.name}.`);
    announce(`This sweep has been replaced, and is now named ${sweep.name}. `, link);
  }
  if (sweep && source.live) place.correct(sweep);
  answeredAt = new Date();
  $("login").hidden = true;
  $("lost").hidden = true;
  $("empty").hidden = Boolean(sweep) || isListingOpen();
  if (!sweep) fill($("empty"), [location.hash, namesake?.id], () => whyNoSweep(namesake));
  updateNavigation(status, sweep);
  await updateSweep(sweep && (await source.sweep(sweep)));
  await updateListing(status);
}

async function useTicket() {
  try {
    await source.logIn(place.get("login"));
    $("login-problem").textContent = "";
  } catch (error) {
    if (error.status !== 401) throw error;
    $("login-problem").textContent = "That link has expired, or is of another fleet. `tunefleet up` prints a new one.";
  }
  place.set("login", "");
}

async function useToken(event) {
  event.preventDefault();
  try {
    await source.logIn($("token").value.trim());
    refresh();
  } catch (error) {
    $("login-problem").textContent =
      error.status === 401 ? "That is not this fleet's token." : "The controller does not answer.";
    $("token").select();
  }
}

function onFailure(error) {
  if (error.status === 404) return; // What has just been deleted is gone from the next answer.
  if (error.status === 401) {
    for (const id of ["sweep", "listing", "details", "empty", "lost"]) $(id).hidden = true;
    $("login").hidden = false;
    $("token").focus();
    return;
  }
  const since = answeredAt ? ` This is how things stood at ${answeredAt.toLocaleTimeString()}.` : "";
  $("lost").textContent = `Lost the controller, and trying again.${since} ${error.status ? error.message : ""}`;
  $("lost").hidden = false;
  console.warn(error);
}

/** Updates now, or as soon as the update in progress ends. A slow update is followed by a longer pause. */
async function refresh() {
  refreshAgain = refreshing;
  if (refreshing) return;
  refreshing = true;
  clearTimeout(timer);
  const began = performance.now();
  await update().catch(onFailure);
  refreshing = false;
  const pause = Math.min(5000, Math.max(1000, 2 * (performance.now() - began)));
  if (refreshAgain) refresh();
  else if (source.live && !document.hidden && $("login").hidden) timer = setTimeout(refresh, pause);
}

function setTheme(choice) {
  const isDark = choice ? choice === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  document.documentElement.classList.toggle("dark", isDark);
  if (choice && source.live) localStorage.setItem("theme", choice);
  refresh();
}

const storedTheme = () => source.live && localStorage.getItem("theme");

$("login").addEventListener("submit", useToken);
$("theme").addEventListener("click", () =>
  setTheme(document.documentElement.classList.contains("dark") ? "light" : "dark"),
);
for (const id of ["axis", "smoothing", "logarithmic", "filter"]) $(id).addEventListener("input", refresh);
document.addEventListener("visibilitychange", refresh);
window.addEventListener("hashchange", refresh);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => setTheme(storedTheme()));
document.body.classList.toggle("report", !source.live);
setTheme(storedTheme());
