// The same relay written by hand on Bun, whose server is uWebSockets. It parses, checks and
// re-serialises each envelope. Arguments: port, an unused Redis URL, certificate and key or "".
const [port, , cert, key] = process.argv.slice(2);
const UUID = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/i;
const METHOD = /^[a-z][a-z0-9_.-]{0,127}$/i;
const sockets = new Map();

function isValid({ type, message_id, target, method, reply_to, payload }) {
  const isAddressed =
    type === "response"
      ? UUID.test(reply_to)
      : (type === "event" || type === "request") && METHOD.test(method);
  const isObject = typeof payload === "object" && payload !== null && !Array.isArray(payload);
  return isAddressed && isObject && UUID.test(message_id) && UUID.test(target);
}

Bun.serve({
  hostname: "127.0.0.1",
  port: Number(port),
  tls: cert ? { cert: Bun.file(cert), key: Bun.file(key) } : undefined,
  fetch(request, server) {
    server.upgrade(request, { data: {} });
  },
  websocket: {
    maxPayloadLength: 262144,
    message(socket, text) {
      const message = JSON.parse(text);
      const { user, machine } = socket.data;
      if (!user) {
        Object.assign(socket.data, message);
        sockets.set(`${message.user}:${message.machine}`, socket);
        socket.send('{"type":"welcome"}');
      } else if (isValid(message)) {
        message.source = machine;
        message.routed_at = Date.now();
        sockets.get(`${user}:${message.target}`)?.send(JSON.stringify(message));
      }
    },
    close({ data }) {
      sockets.delete(`${data.user}:${data.machine}`);
    },
  },
});
