// Searches the samples. Their text enters the page only as text nodes, never as markup.
"use strict";

const FIRST_SHOWN = 8;
const MORE_SHOWN = 40;
const KINDS = {
  all: () => true,
  correct: (sample) => sample.correct === true,
  wrong: (sample) => sample.correct === false,
  cutOff: (sample) => sample.finish_reason === "length",
  toolFailures: (sample) => Object.keys(sample.tool_failures ?? {}).length > 0,
  errors: (sample) => sample.error_spans.length > 0,
};
const unrewardedLast = (a, b) => ("reward" in b) - ("reward" in a);
const ORDERS = {
  latest: (a, b) => b.step - a.step,
  earliest: (a, b) => a.step - b.step,
  highest: (a, b) => unrewardedLast(a, b) || b.reward - a.reward,
  lowest: (a, b) => unrewardedLast(a, b) || a.reward - b.reward,
};

const byId = (id) => document.getElementById(id);
const { prompts, samples } = JSON.parse(byId("sample-data").textContent);
for (const sample of samples) {
  sample.searched = `${prompts[sample.prompt]}\n${sample.pieces.map(([text]) => text).join("")}`.toLowerCase();
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter(Boolean));
  return made;
}

function responseOf(sample) {
  const badge = (text, className = "") => element("span", `badge ${className}`, text);
  const rounded = (value) => Number(value.toPrecision(4));
  const parts = Object.entries(sample.rewards ?? {});
  const facts = element(
    "p",
    "facts",
    "correct" in sample && (sample.correct ? badge("correct", "good") : badge("wrong", "bad")),
    badge("reward" in sample ? `reward ${rounded(sample.reward)}` : "no reward"),
    ...(parts.length > 1 ? parts : []).map(([name, value]) => badge(`${name} ${value === null ? "none" : rounded(value)}`)),
    KINDS.cutOff(sample) && badge("cut off"),
    ...Object.entries(sample.tool_failures ?? {}).map(([kind, count]) => badge(`failed calls: ${count} ${kind}`, "bad")),
    ...sample.error_spans.map(({ kind, start, end }) => badge(`${kind}: tokens ${start + 1} to ${end}`, kind)),
    "extracted" in sample && element("span", "extracted", `read as ${sample.extracted}`),
  );
  const pieces = sample.pieces.map(([text, kind]) => (kind ? element("mark", kind, text) : text));
  const turns = sample.turns.map(([speaker, text]) =>
    element("div", speaker.startsWith("tool") ? "turn result" : "turn", element("span", "speaker", speaker), element("pre", "", text)),
  );
  const body = turns.length ? element("div", "response", ...turns) : element("pre", "response", ...pieces);
  return element("div", "sample", body, facts);
}

function cardOf(sample) {
  const place = [!byId("run").hidden && sample.run, `step ${sample.step}`, sample.answer && `answer ${sample.answer}`];
  const prompt = element("pre", "prompt", prompts[sample.prompt]);
  return element("article", "", element("div", "asked", element("p", "facts", place.filter(Boolean).join(" · ")), prompt));
}

function show(count) {
  const [query, run] = [byId("search").value.toLowerCase(), byId("run").value];
  const found = samples
    .filter((sample) => sample.searched.includes(query) && (!run || sample.run === run))
    .filter(KINDS[byId("kind").value])
    .sort(ORDERS[byId("order").value]);
  const list = byId("list");
  list.replaceChildren();
  found.slice(0, count).forEach((sample, at) => {
    const sameGroup = at > 0 && ["run", "step", "prompt", "answer"].every((key) => sample[key] === found[at - 1][key]);
    if (!sameGroup) list.append(cardOf(sample));
    list.lastChild.append(responseOf(sample));
  });
  byId("matches").textContent = found.length
    ? `Showing ${Math.min(count, found.length).toLocaleString("en")} of ${found.length.toLocaleString("en")}`
    : "No sample in this page matches.";
  byId("more").hidden = count >= found.length;
  byId("more").onclick = () => show(count + MORE_SHOWN);
}

byId("filters").addEventListener("input", () => show(FIRST_SHOWN));
show(FIRST_SHOWN);
