# HOSTLER_TLS=/etc/hostler/tls docker compose -f docker-compose.yml -f certificate.yml up
#
# Serves HTTPS on every address, with fullchain.pem and key.pem from that folder. User 10001 must be able to read them.
services:
  master:
    environment:
      HOSTLER_TLS_CERT_FILE: /tls/fullchain.pem
      HOSTLER_TLS_KEY_FILE: /tls/key.pem
    ports: !override
      - "${HOSTLER_PORT:-0.0.0.0:8080}:8080"
    volumes:
      - ${HOSTLER_TLS:?name the folder of the certificate}:/tls:ro
