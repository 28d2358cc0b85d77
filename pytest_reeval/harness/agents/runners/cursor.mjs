// One turn of the Cursor SDK: the prompt comes on stdin, and events go out as JSON lines.

import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { resolve } from "node:path";
import { text } from "node:stream/consumers";

const { effort, agentId, backendUrl, agent: options } = JSON.parse(readFileSync(process.argv[2]));
const emit = (event) => process.stdout.write(`${JSON.stringify(event)}\n`);

// The SDK reads this as it loads, and logs to stdout.
process.env.CURSOR_BACKEND_URL = backendUrl;
console.log = console.info = console.error;

const require = createRequire(import.meta.url);
const beside = (node) => resolve(node, "../../lib");
const globalFolders = [beside(process.execPath), "/usr/local/lib", beside(process.argv0)];
const { Agent, Cursor } = require(require.resolve("@cursor/sdk", { paths: globalFolders }));

// Each model has its own name for the parameter that sets its effort.
async function effortParameter() {
  const { id } = options.model;
  const models = await Cursor.models.list({ apiKey: options.apiKey });
  const model = models.find((each) => each.id === id || each.aliases?.includes(id));
  const takesIt = ({ values }) => values.some(({ value }) => value === effort);
  const parameter = model?.parameters?.find(takesIt);
  if (!parameter) throw new Error(`Cursor lists no effort "${effort}" for the model ${id}`);
  return { id: parameter.id, value: effort };
}

async function takeTurn() {
  if (effort) options.model.params = [await effortParameter()];
  const agent = await (agentId ? Agent.resume(agentId, options) : Agent.create(options));
  emit({ type: "agent", agentId: agent.agentId });
  const run = await agent.send(await text(process.stdin), { onDelta: ({ update }) => emit(update) });
  return run.wait();
}

const failed = ({ message }) => ({ status: "error", error: { message } });
const result = await takeTurn().catch(failed);
emit({ type: "result", ...result });
process.stdout.write("", () => process.exit(result.status === "finished" ? 0 : 1));
