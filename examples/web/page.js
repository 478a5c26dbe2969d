import { feedsFor, open } from "./model.js";

const [form, button, status, results] = ["form", "button", "#status", "dl"].map((each) => document.querySelector(each));

function show(name, text) {
  results.appendChild(document.createElement("dt")).textContent = name;
  results.appendChild(document.createElement("dd")).textContent = text;
}

async function timed(name, work) {
  status.textContent = `${name}…`;
  const started = performance.now();
  const result = await work();
  show(name, `${(performance.now() - started).toFixed(1)} ms`);
  return result;
}

/** The largest values of the last row: for a language model, the likeliest next tokens. */
function largest({ data, dims }) {
  const row = Array.from(data.slice(-dims.at(-1)), (value, index) => [index, Number(value)]);
  row.sort((one, other) => other[1] - one[1]);
  return row.slice(0, 5).map(([index, value]) => `${index} (${value.toPrecision(4)})`).join(", ");
}

async function run(url, tokens) {
  const session = await timed("Loading", () => open(url));
  try {
    const feeds = feedsFor(session, tokens);
    const [name] = session.outputNames;
    await timed("First run", () => session.run(feeds, [name])); // compiles the shaders
    const outputs = await timed("Second run", () => session.run(feeds, [name]));
    show("Output", `${name} [${outputs[name].dims.join(", ")}]`);
    show("Top 5", largest(outputs[name]));
  } finally {
    await session.release();
  }
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  button.disabled = true;
  results.replaceChildren();
  try {
    await run(form.model.value, form.tokens.value.match(/\d+/g).map(Number));
    status.textContent = "Done.";
  } catch (error) {
    status.textContent = `Failed: ${error.message ?? error}`;
  }
  button.disabled = false;
});

const given = new URLSearchParams(location.search).get("model");
if (given) {
  form.model.value = given;
  form.requestSubmit();
}
