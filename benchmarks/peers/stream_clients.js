// A producer or a reader of streams, on the bridge's TypeScript client or on Socket.IO's client.
// Arguments: "bridge" or Socket.IO's URL, then "producer" or "reader". See stream_client.py.
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { io } from "socket.io-client";
import { Agent } from "../../sdk/typescript/dist/index.js";
import { nodeOptions } from "../../sdk/typescript/dist/node/index.js";

const [relay, role] = process.argv.slice(2);
const now = () => Number(process.hrtime.bigint()) / 1e9; // The same clock in every process.

async function* items({ count, size, gap }) {
  const line = "x".repeat(size);
  for (let n = 0; n < count; n++) {
    if (gap) await sleep(gap * 1000);
    yield gap ? { line, at: now() } : { line };
  }
}

async function onBridge() {
  const agent = new Agent({ ...nodeOptions(role), deviceName: role });
  agent.onStream("items", ({ payload }) => items(payload));
  await agent.start();
  return async (load, onItem) => {
    for await (const item of agent.stream("producer", "items", load)) onItem(item);
  };
}

// Socket.IO has no streams. Each item is an event, with no flow control and no check for gaps.
async function onSocketIO() {
  const socket = io(relay, { transports: ["websocket"], auth: { user: "user", machine: role } });
  let reading;
  socket.on("message", async ({ source, load, item }) => {
    if (load) {
      for await (const item of items(load)) socket.emit("message", { target: source, item });
      socket.emit("message", { target: source });
    } else if (item) {
      reading.onItem(item);
    } else {
      reading.onEnd();
    }
  });
  await new Promise((resolve) => socket.once("connect", resolve));
  return (load, onItem) =>
    new Promise((onEnd) => {
      reading = { onItem, onEnd };
      socket.emit("message", { target: "producer", load });
    });
}

const read = await (relay === "bridge" ? onBridge() : onSocketIO());
console.log("{}");
for await (const line of createInterface({ input: process.stdin })) {
  const result = { characters: 0, delays: [] };
  await read(JSON.parse(line), (item) => {
    result.characters += item.line.length;
    if (item.at) result.delays.push(now() - item.at);
  });
  console.log(JSON.stringify(result));
}
process.exit();
