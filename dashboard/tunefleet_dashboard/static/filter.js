// Which runs the ranking's filter lets through.

/** A number is compared as a number, both in full and as the ranking rounds it. A list matches each of its items. */
function isWrittenAs(value, text) {
  if (Array.isArray(value)) {
    return text.split(",").every((part) => !part || value.some((item) => isWrittenAs(item, part)));
  }
  if (typeof value === "number") return [value, Number(plain(value))].includes(Number(text));
  return plain(value).toLowerCase() === text;
}

/** A word is `key=value`, a number, or a part of any text that the run's row shows. */
function matchesWord(run, word) {
  const values = Object.entries({ run: run.id, state: run.state, ...run.params });
  const [, key, text] = word.match(/^([^=]+)=(.*)$/) ?? [];
  if (key) {
    const named = values.filter(([name]) => `.${name.toLowerCase()}`.endsWith(`.${key}`));
    return named.some(([, value]) => !text || isWrittenAs(value, text));
  }
  if (Number.isFinite(Number(word))) return values.some(([, value]) => isWrittenAs(value, word));
  if (word === "tied" && run.tied) return true;
  return `${run.state} ${run.parent ? cloneOf(run) : ""} ${label(run)}`.toLowerCase().includes(word);
}

/** Spaces may stand around `=`, and after a list's commas. Neither joins a value to the next `key=`. */
function wordsOf(filter) {
  const joined = filter.replace(/\s+=/g, "=").replace(/([=,])\s+(?!\S*=)(?=\S)/g, "$1");
  return joined
    .toLowerCase()
    .split(/,?\s+|,$/)
    .filter(Boolean);
}

function filtered(runs, filter) {
  const words = wordsOf(filter);
  return runs.filter((run) => words.every((word) => matchesWord(run, word)));
}
