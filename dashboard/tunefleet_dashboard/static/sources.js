// Where the page's data comes from: the controller, or in a report the page itself.

class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

class Controller {
  live = true;
  token = localStorage.getItem("token");

  async call(path, { body, token = this.token, seconds = 10, headers = {} } = {}) {
    const response = await fetch(`api/v1${path}`, {
      method: body ? "POST" : "GET",
      headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json", ...headers },
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(seconds * 1000),
    }).catch((cause) => {
      throw new Error("The controller does not answer.", { cause });
    });
    const isJson = response.status !== 204 && response.headers.get("Content-Type") === "application/json";
    const answer = await (isJson ? response.json() : response.text());
    if (!response.ok) throw new Refused(response.status, answer.detail ?? `It answered ${response.status}.`);
    return answer;
  }

  /** Takes the token, or a login link's ticket. */
  async logIn(secret) {
    this.token = (await this.call("/login", { body: {}, token: secret.replace(/[^ -~]/gu, encodeURIComponent) })).token;
    localStorage.setItem("token", this.token);
  }

  /** A dot and an id mean the same sweep even after another has taken its name. */
  of = (sweep, rest = "", options = {}) => this.call(`/sweeps/.${encodeURIComponent(sweep.id)}${rest}`, options);
  status = () => this.call("/status");
  listing = () => this.call("/sweeps", { seconds: 300 });
  fields = () => this.call("/fields");
  sweep = (sweep) => this.of(sweep);
  chunks = (sweep) => this.of(sweep, "/chunks");
  config = (sweep, run) => this.of(sweep, `/runs/${run}/config`);
  log = (sweep, run) => this.of(sweep, `/runs/${run}/log?tail=200000`);
  samples = (sweep, run) => this.of(sweep, `/runs/${run}/samples`);
  importance = (sweep) => this.of(sweep, "/importance", { seconds: 300 });
  hasAnswers = (run) => Boolean(run.predictions);
  answers = (sweep, run) => this.of(sweep, `/runs/${run}/answers`, { seconds: 300 });
  change = (sweep, route, body, requestKey) =>
    this.of(sweep, `/${route}`, { body, seconds: 600, headers: { "Idempotency-Key": requestKey } });
  curves = (sweep, runs, options) =>
    this.of(sweep, `/curves?${new URLSearchParams([...Object.entries(options), ...runs.map((id) => ["run", id])])}`);
}

class Report {
  live = false;
  data = JSON.parse($("data").textContent);

  status = async () => ({ workers: [], sweeps: [this.data.sweep] });
  sweep = async () => this.data.sweep;
  chunks = async () => this.data.chunks;
  config = async (_, run) => this.data.runs[run].config;
  log = async (_, run) => this.data.runs[run].log;
  samples = async (_, run) => this.data.runs[run].samples;
  importance = async () => this.data.importance;
  hasAnswers = (run) => run.id in this.data.answers;
  answers = async (_, run) => this.data.answers[run];
  curves = async (_, runs, { metric }) => (this.data.curves[metric] ?? []).filter((curve) => runs.includes(curve.run));
}

const source = $("data") ? new Report() : new Controller();

/** The sweep and the run that are open. They are in the address, so that it can be shared and gone back to. */
const place = {
  get: (key) => new URLSearchParams(location.hash.slice(1)).get(key),
  link: (sweep, run) => `#${new URLSearchParams({ sweep: sweep.name, id: sweep.id, ...(run && { run }) })}`,

  /** Writes the open sweep's id and present name into the address. */
  correct(sweep) {
    const link = place.link(sweep, place.get("run"));
    if (link !== location.hash) history.replaceState(null, "", link);
  },

  /** Changes one key of the address, and adds no entry to the browser's history. An empty value removes the key. */
  set(key, value) {
    const keys = new URLSearchParams(location.hash.slice(1));
    if (value) keys.set(key, value);
    else keys.delete(key);
    history.replaceState(null, "", `#${keys}`);
  },
};
