// The same unicast relay on Socket.IO. Arguments: port, Redis URL or "", certificate and key or "".
import { readFileSync } from "node:fs";
import http from "node:http";
import https from "node:https";
import { createShardedAdapter } from "@socket.io/redis-adapter";
import { createClient } from "redis";
import { Server } from "socket.io";

const [port, redisUrl, cert, key] = process.argv.slice(2);
const server = cert
  ? https.createServer({ cert: readFileSync(cert), key: readFileSync(key) })
  : http.createServer();
const io = new Server(server, { transports: ["websocket"], serveClient: false });

if (redisUrl) {
  const [publisher, subscriber] = [0, 1].map(() => createClient({ url: redisUrl }));
  await Promise.all([publisher.connect(), subscriber.connect()]);
  io.adapter(createShardedAdapter(publisher, subscriber));
}

const local = new Map();
io.on("connection", (socket) => {
  const { user, machine } = socket.handshake.auth;
  const address = `${user}:${machine}`;
  local.set(address, socket);
  socket.join(address);
  socket.on("disconnect", () => local.delete(address));
  socket.on("message", (message) => {
    const target = `${user}:${message.target}`;
    message.source = machine;
    message.routed_at = Date.now();
    (local.get(target) ?? io.to(target)).emit("message", message);
  });
});
server.listen(Number(port), "127.0.0.1");
