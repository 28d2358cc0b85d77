// Sends `fetch` through the proxy on a Node that is too old for NODE_USE_ENV_PROXY, and keeps
// Node 22 from warning of that variable. Every Node loads this, so it has no recent syntax.
const [major, minor] = process.versions.node.split(".").map(Number);
const hasOwnSupport = major >= 24 || (major === 22 && minor >= 21);
const DISPATCHER = Symbol.for("undici.globalDispatcher.1");
let dispatcher;

const bare = (hostname) => hostname.replace(/^\[|\]$/g, "");

function proxyFor({ hostname, protocol }) {
  const isDirect = (process.env.no_proxy || "").split(",").includes(bare(hostname));
  return !isDirect && process.env[`${protocol.slice(0, -1)}_proxy`];
}

function connect({ hostname, port, protocol }, done) {
  const net = require("node:net");
  const isTls = protocol === "https:";
  const host = bare(hostname);
  port = Number(port) || (isTls ? 443 : 80);

  let isDone = false;
  const finish = (error, socket) => {
    if (!isDone) done(error, socket);
    isDone = true;
  };
  const opened = (socket) => {
    socket.on("error", finish);
    if (!isTls) return finish(null, socket);
    const servername = net.isIP(host) ? undefined : host;
    const tls = require("node:tls").connect({ socket, host, servername }, () => finish(null, tls));
    tls.on("error", finish);
  };

  const proxy = proxyFor({ hostname, protocol });
  if (!proxy) {
    const socket = net.connect({ host, port }, () => opened(socket)).on("error", finish);
    return;
  }
  const path = `${net.isIPv6(host) ? `[${host}]` : host}:${port}`;
  require("node:http")
    .request(proxy, { method: "CONNECT", path, headers: { host: path }, agent: false })
    .on("connect", (reply, socket) => {
      if (reply.statusCode === 200) return opened(socket);
      socket.destroy();
      finish(new Error(`the proxy answered ${reply.statusCode} for ${path}`));
    })
    .on("error", finish)
    .end();
}

if (hasOwnSupport) {
  const emit = process.emit;
  process.emit = function (event, detail) {
    const isNoise = event === "warning" && detail && detail.code === "UNDICI-EHPA";
    return isNoise ? false : emit.apply(this, arguments);
  };
} else if (major >= 18 && global.fetch) {
  const fetch = global.fetch;
  global.fetch = async function (input, init) {
    const url = new URL((input && input.url) || input);
    if ((init && init.dispatcher) || !proxyFor(url)) return fetch(input, init);
    // This loads Node's HTTP client, which takes a while and so waits for the first call.
    const request = new Request(input, init);
    const Agent = Object(global[DISPATCHER]).constructor;
    // A program may have put in its own, such as a mock.
    if (Agent.name !== "Agent") return fetch(request);
    dispatcher = dispatcher || new Agent({ connect });
    return fetch(request, { dispatcher });
  };
}
