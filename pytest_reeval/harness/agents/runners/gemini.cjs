// Gemini CLI fetches no URL whose host it cannot look up, and a sandbox has no DNS. The egress
// proxy checks each address itself, so the CLI is given a public one, to which it never connects.

const dns = require("node:dns/promises");

const { lookup } = dns;
const found = { address: "1.0.0.0", family: 4 };
dns.lookup = (host, options) => lookup(host, options).catch(() => (options?.all ? [found] : found));
require("node:module").syncBuiltinESMExports();

// The agent's own commands are not to load this file.
process.env.NODE_OPTIONS = process.env.NODE_OPTIONS.replace(/ ?--require="[^"]*"$/, "");
if (!process.env.NODE_OPTIONS) delete process.env.NODE_OPTIONS;
