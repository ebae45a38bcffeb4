# Two instances behind nginx, with stores of their own. See docs/deployment.md.
name: monkeycode-bridge

x-bridge: &bridge
  build: {context: .., dockerfile: ops/Dockerfile}
  environment:
    BRIDGE_PUBLIC_URL: ${BRIDGE_PUBLIC_URL:?the URL at which users reach MonkeyCode}
    BRIDGE_SESSION_REDIS_URL: ${BRIDGE_SESSION_REDIS_URL:?the Redis of MonkeyCode's backend}
    BRIDGE_DATABASE_URL: postgresql://bridge:${STORE_PASSWORD:?letters and digits}@postgres/bridge
    BRIDGE_REDIS_URL: redis://:${STORE_PASSWORD}@redis
    BRIDGE_TRUSTED_PROXIES: 172.29.84.10
    BRIDGE_OPS_HOST: 0.0.0.0 # For this network only: the port is not published.
  extra_hosts: &monkeycode
    - monkeycode-backend:${MONKEYCODE_ADDRESS:-host-gateway}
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
  bridge-1:
    <<: *bridge
    networks: {default: {ipv4_address: 172.29.84.11}}

  bridge-2:
    <<: *bridge
    networks: {default: {ipv4_address: 172.29.84.12}}

  nginx:
    image: nginx:1.28-alpine
    networks: {default: {ipv4_address: 172.29.84.10}}
    ports: ["${HTTPS_PORT:-443}:443"]
    volumes:
      - ./nginx.conf:/etc/nginx/nginx.conf:ro
      - ${TLS_FOLDER:?a folder with fullchain.pem and privkey.pem}:/etc/nginx/tls:ro
    extra_hosts: *monkeycode
    depends_on: [bridge-1, bridge-2]
    restart: unless-stopped
    ulimits: *files

  postgres:
    image: postgres:17-alpine
    environment:
      POSTGRES_USER: bridge
      POSTGRES_PASSWORD: ${STORE_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]
    restart: unless-stopped

  redis:
    image: redis:7-alpine
    # Every key expires soon, so nothing is saved to disk.
    command: [redis-server, --save, "", --maxmemory-policy, noeviction, --requirepass, "${STORE_PASSWORD}"]
    restart: unless-stopped

networks:
  default:
    ipam:
      config: [{subnet: 172.29.84.0/24, ip_range: 172.29.84.128/25}]

volumes:
  postgres:
