// Arguments: `fetch` or `openai`, then as Chat.java. Prints the replies by lines.
import OpenAI from "openai";

const [kind, apiKey, plain, streamed, ...urls] = process.argv.slice(2);

const clients = {
  async fetch(baseURL, body) {
    const headers = { Authorization: `Bearer ${apiKey}`, "Content-Type": "application/json" };
    const reply = await fetch(`${baseURL}/chat/completions`, { method: "POST", headers, body });
    for await (const bytes of reply.body) process.stdout.write(bytes);
    console.log();
  },
  async openai(baseURL, body) {
    const reply = await new OpenAI({ baseURL, apiKey, maxRetries: 0 }).chat.completions.create(JSON.parse(body));
    if (reply.choices) return console.log(JSON.stringify(reply));
    for await (const chunk of reply) console.log(`data: ${JSON.stringify(chunk)}`);
  },
};

for (const [index, url] of urls.entries()) {
  for (const body of [plain, streamed.replace("GATE", kind + (index + 3))]) await clients[kind](url, body);
}
