// Looks up a model's artifact over the daemon's JSON-RPC protocol, using only Node's own modules.
//   node lookup.mjs SOCKET MODEL [ONNXRUNTIME_VERSION]
// `ortcache status --json` names the socket. With a version, another runtime's artifact is refused.
import net from "node:net";
import path from "node:path";
import readline from "node:readline";

const [socketPath, model, version] = process.argv.slice(2);
const socket = net.connect(socketPath);
// The daemon sends heartbeats while it works, so silence means that it is stuck.
socket.setTimeout(2000, () => socket.destroy(new Error("the daemon does not answer")));
const lines = readline.createInterface({ input: socket })[Symbol.asyncIterator]();

async function call(method, params) {
  socket.write(JSON.stringify({ jsonrpc: "2.0", id: 1, method, params }) + "\n");
  for (;;) {
    const { value, done } = await lines.next();
    if (done) throw new Error("the daemon closed the connection");
    const message = JSON.parse(value);
    if (message.error) throw new Error(message.error.message);
    if ("result" in message) return message.result;
  }
}

await call("hello", { protocol: 1 });
const found = await call("lookup", { path: path.resolve(model), ask: { version }, wait: true });
socket.end();
console.log(JSON.stringify(found));
process.exitCode = found.state === "hit" ? 0 : 1;
