// Run by test_clients.py. The client reads its URL and key from the environment.
import assert from "node:assert/strict";
import OpenAI from "openai";

const client = new OpenAI({ maxRetries: 0 });
const [model, embedder] = (await client.models.list()).data.map(({ id }) => id);
const question = { role: "user", content: "What is the capital of France?" };
const request = { model, messages: [question], temperature: 0, max_completion_tokens: 40, stop: "." };

const completion = await client.chat.completions.create(request);
assert.match(completion.choices[0].message.content, /Paris/);

const stream = client.chat.completions.stream({ ...request, stream_options: { include_usage: true } });
const streamed = await stream.finalChatCompletion();
assert.match(streamed.choices[0].message.content, /Paris/);
assert.ok(streamed.usage.prompt_tokens_details.cached_tokens > 0);

const countries = [];
const capital = {
  name: "capital",
  description: "Find a country's capital.",
  parameters: { type: "object", properties: { country: { enum: ["France"] } }, required: ["country"] },
  parse: JSON.parse,
  function: ({ country }) => (countries.push(country), "Paris"),
};
await client.chat.completions
  .runTools({
    ...request,
    stream: true,
    tools: [{ type: "function", function: capital }],
    tool_choice: { type: "function", function: { name: "capital" } },
  })
  .done();
assert.deepEqual(countries, ["France"]);

const { data } = await client.embeddings.create({ model: embedder, input: ["a cat"] });
assert.equal(data[0].embedding.length, 384);
assert.ok(Math.abs(Math.hypot(...data[0].embedding) - 1) < 1e-3);

await assert.rejects(client.chat.completions.create({ ...request, n: 0 }), OpenAI.BadRequestError);
await assert.rejects(new OpenAI({ apiKey: "wrong" }).models.list(), OpenAI.AuthenticationError);
