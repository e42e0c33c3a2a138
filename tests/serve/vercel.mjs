// Run by test_sdks.py. The provider reads its URL and key from the environment.
import assert from "node:assert/strict";
import { openai } from "@ai-sdk/openai";
import { jsonSchema, stepCountIs, streamText, tool } from "ai";

async function ask(model, maxOutputTokens) {
  const asked = [];
  const get_delivery_status = tool({
    description: "Say where an order is.",
    inputSchema: jsonSchema({ type: "object", properties: { order_id: { type: "string" } }, required: ["order_id"] }),
    execute: async ({ order_id }) => (asked.push(order_id), `Order ${order_id} is in Lyon.`),
  });
  const request = { model, prompt: "Where is order A-17?", temperature: 0, maxOutputTokens };
  const result = streamText({ ...request, tools: { get_delivery_status }, stopWhen: stepCountIs(3) });
  let text = "";
  for await (const piece of result.textStream) text += piece;
  return { asked, text };
}

for (const model of [openai("gpt-4o"), openai.chat("gpt-4o")]) {
  const { asked, text } = await ask(model, 100);
  assert.deepEqual(asked, ["A-17"]);
  assert.match(text, /Lyon/);
  assert.deepEqual((await ask(model, 20)).asked, [], "a call that was cut off must not run");
}
