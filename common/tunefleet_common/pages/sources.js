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

  async call(path, { body, token = this.token, seconds = 10 } = {}) {
    const response = await fetch(`api/v1${path}`, {
      method: body ? "POST" : "GET",
      headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(seconds * 1000),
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

  of = (name, rest = "", options = {}) => this.call(`/sweeps/${encodeURIComponent(name)}${rest}`, options);
  status = () => this.call("/status");
  sweep = (name) => this.of(name);
  chunks = (name) => this.of(name, "/chunks");
  config = (name, run) => this.of(name, `/runs/${run}/config`);
  log = (name, run) => this.of(name, `/runs/${run}/log?tail=200000`);
  samples = (name, run) => this.of(name, `/runs/${run}/samples`);
  order = (name, verb, runs) => this.of(name, `/${verb}`, { body: { runs }, seconds: 600 });
  clone = (name, run, set, start) => this.of(name, `/runs/${run}/clone`, { body: { set, start }, seconds: 600 });
  curves = (name, runs, options) =>
    this.of(name, `/curves?${new URLSearchParams([...Object.entries(options), ...runs.map((id) => ["run", id])])}`);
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
  curves = async (_, runs, { metric }) => (this.data.curves[metric] ?? []).filter((curve) => runs.includes(curve.run));
}

const source = $("data") ? new Report() : new Controller();

/** The sweep and the run that are open. They are in the address, so that it can be shared and gone back to. */
const place = {
  get: (key) => new URLSearchParams(location.hash.slice(1)).get(key),
  link: (sweep, run) => `#${new URLSearchParams(run ? { sweep, run } : { sweep })}`,
};
