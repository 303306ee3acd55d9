// Logs in, lists the sweeps and workers, and keeps the page up to date.

let answeredAt, refreshing, refreshAgain, timer;

function updateNavigation(status, open) {
  fill($("sweeps"), [status.sweeps, open], () =>
    status.sweeps.map(({ name, state }) =>
      element("a", { href: place.link(name), "aria-current": name === open && "page" }, name, element("small", {}, stateMark(state)))));
  const doing = (worker) => {
    if (worker.run) return `${worker.sweep}, run ${worker.run}`;
    if (worker.set_aside) return `set aside: ${worker.set_aside}`;
    return worker.pid ? "idle" : "starting";
  };
  const workers = status.workers.map((each) => [each.name, each.device, doing(each)]);
  fill($("workers"), workers, () =>
    workers.length
      ? workers.map(([name, ...notes]) => element("div", { class: "worker" }, name, notes.map((note) => element("small", {}, note))))
      : element("div", { class: "worker muted" }, "None has joined."));
}

async function update() {
  if (place.get("login")) await useTicket();
  const status = await source.status();
  const name = (source.live && place.get("sweep")) || (status.sweeps.find(isActive) ?? status.sweeps[0])?.name;
  const exists = status.sweeps.some((sweep) => sweep.name === name);
  if (exists && !place.get("sweep") && source.live) history.replaceState(null, "", place.link(name));
  [$("login").hidden, $("lost").hidden, $("empty").hidden, answeredAt] = [true, true, exists, new Date()];
  $("empty").textContent = name ? `There is no sweep named ${name}.` : "There are no sweeps yet. Start one with: tunefleet submit SPEC";
  updateNavigation(status, name);
  await updateSweep(exists ? await source.sweep(name) : null);
}

async function useTicket() {
  const refused = await source.logIn(place.get("login")).catch((error) => (error.status === 401 ? true : Promise.reject(error)));
  $("login-problem").textContent = refused ? "That link has expired, or is of another fleet. `tunefleet up` prints a new one." : "";
  history.replaceState(null, "", place.get("sweep") ? place.link(place.get("sweep")) : location.pathname);
}

function onFailure(error) {
  if (error.status === 401) {
    [$("login").hidden, $("sweep").hidden, $("details").hidden, $("empty").hidden, $("lost").hidden] = [false, true, true, true, true];
  } else if (error.status !== 404) {  // What has just been deleted is gone from the next answer.
    const since = answeredAt ? ` This is how things stood at ${answeredAt.toLocaleTimeString()}.` : "";
    $("lost").textContent = `Lost the controller, and trying again.${since} ${error.status ? error.message : ""}`;
    $("lost").hidden = false;
    console.warn(error);
  }
}

/** Updates now, or as soon as the update in progress ends. A slow update is followed by a longer pause. */
async function refresh() {
  if (refreshing) return void (refreshAgain = true);
  const began = performance.now();
  [refreshing, refreshAgain] = [true, false];
  clearTimeout(timer);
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

$("login").onsubmit = (event) => {
  event.preventDefault();
  const problem = (error) => (error.status === 401 ? "That is not this fleet's token." : "The controller does not answer.");
  source.logIn($("token").value.trim()).then(refresh, (error) => ($("login-problem").textContent = problem(error)));
};
$("theme").onclick = () => setTheme(document.documentElement.classList.contains("dark") ? "light" : "dark");
$("close").onclick = () => openRun(null);
for (const id of ["axis", "smoothing", "logarithmic", "filter"]) $(id).oninput = refresh;
// As `onkeydown`, a handler that returns false would cancel the key.
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !$("dialog").open && !$("details").hidden) openRun(null);
});
document.onvisibilitychange = window.onhashchange = refresh;
matchMedia("(prefers-color-scheme: dark)").onchange = () => setTheme(storedTheme());
document.body.classList.toggle("report", !source.live);
setTheme(storedTheme());
