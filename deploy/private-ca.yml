# HOSTLER_TLS_NAMES=10.0.0.5,llm.example.com docker compose -f docker-compose.yml -f private-ca.yml up
#
# Serves HTTPS on every address, from a CA that the master makes for those names and keeps in its volume.
services:
  master:
    environment:
      HOSTLER_PRIVATE_CA: /data/tls
      HOSTLER_TLS_NAMES: ${HOSTLER_TLS_NAMES:?list the names and addresses that clients use}
    ports: !override
      - "${HOSTLER_PORT:-0.0.0.0:8080}:8080"
