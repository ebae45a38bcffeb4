# Two instances with stores of their own, and an nginx in front of them and of MonkeyCode's ingress.
# Start MonkeyCode first, on the same host. See docs/deployment.md.
#
# A container on two networks may get an answer from either when it looks up a name, and MonkeyCode
# has a service named redis too. So ours are reached by `-private` aliases, on our network alone.
name: monkeycode-bridge

x-settings: &settings
  BRIDGE_PUBLIC_URL: ${BRIDGE_PUBLIC_URL:?the URL at which users reach MonkeyCode}
  BRIDGE_SESSION_REDIS_URL: ${BRIDGE_SESSION_REDIS_URL:?such as redis://:PASSWORD@monkeycode-ai-redis}
  BRIDGE_DATABASE_URL: postgresql://bridge:${STORE_PASSWORD:?letters and digits}@postgres-private/bridge
  BRIDGE_REDIS_URL: redis://:${STORE_PASSWORD}@redis-private
  BRIDGE_TRUSTED_PROXIES: 172.29.84.10

x-bridge: &bridge
  build: {context: .., dockerfile: ops/Dockerfile}
  depends_on: [postgres, redis]
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:8080/readyz")
    interval: 10s
    timeout: 3s
    start_period: 30s
  stop_grace_period: 15s # Shutdown takes at most 10 s.
  restart: unless-stopped
  ulimits: &files
    nofile: 65536
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  # Fixed addresses: nginx looks names up only at its start, and the instances trust only nginx.
  # The operations port has no login, so it listens on our network and not on MonkeyCode's.
  bridge-1:
    <<: *bridge
    environment: {<<: *settings, BRIDGE_OPS_HOST: 172.29.84.11}
    networks:
      default: {ipv4_address: 172.29.84.11, aliases: [bridge-1-private]}
      monkeycode: {}

  bridge-2:
    <<: *bridge
    environment: {<<: *settings, BRIDGE_OPS_HOST: 172.29.84.12}
    networks:
      default: {ipv4_address: 172.29.84.12, aliases: [bridge-2-private]}
      monkeycode: {}

  nginx:
    image: nginx:1.28-alpine
    networks:
      default: {ipv4_address: 172.29.84.10}
      monkeycode: {}
    ports: ["${HTTPS_PORT:-443}:443"]
    volumes:
      - ./nginx.conf:/etc/nginx/nginx.conf:ro
      - ${TLS_FOLDER:?a folder with fullchain.pem and privkey.pem}:/etc/nginx/tls:ro
    depends_on: [bridge-1, bridge-2]
    restart: unless-stopped
    ulimits: *files

  postgres:
    image: postgres:17-alpine
    networks: {default: {aliases: [postgres-private]}}
    environment:
      POSTGRES_USER: bridge
      POSTGRES_PASSWORD: ${STORE_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]
    restart: unless-stopped

  redis:
    image: redis:7-alpine
    networks: {default: {aliases: [redis-private]}}
    # Instances write their leases again after a restart, so nothing is saved to disk.
    command: [redis-server, --save, "", --maxmemory-policy, noeviction, --requirepass, "${STORE_PASSWORD}"]
    restart: unless-stopped

networks:
  default:
    ipam:
      config: [{subnet: 172.29.84.0/24, ip_range: 172.29.84.128/25}]
  monkeycode:
    external: true
    name: ${MONKEYCODE_NETWORK:-monkeycode-ai_monkeycode}

volumes:
  postgres:
