# Lets workers on other machines join: Redis gets a password, and a port with TLS. See docs/hosts.md.
x-joins: &joins
  environment:
    TUNEFLEET_REDIS_URL: unix://:${REDIS_PASSWORD:?set it in .env}@/run/redis/redis.sock
    TUNEFLEET_STORE: ${TUNEFLEET_STORE:?set it in .env, to a URL that all the hosts reach}

services:
  redis:
    command: [redis-server, --port, "0", --unixsocket, /run/redis/redis.sock, --unixsocketperm, "777",
              --appendonly, "yes", --appendfsync, always, --save, "", --requirepass, "${REDIS_PASSWORD}",
              --bind, 0.0.0.0, --tls-port, "6380", --tls-auth-clients, "no",
              --tls-cert-file, /tls/redis.crt, --tls-key-file, /tls/redis.key]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD} # For the health check.
    ports: ["${REDIS_ADDRESS:?set it in .env, to this machine's address on the hosts' network}:6380:6380"]
    volumes:
      - ${TLS_DIR:-./tls}:/tls:ro
  controller: *joins
  worker: *joins
  flower: *joins
