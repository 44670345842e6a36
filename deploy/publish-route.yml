# docker compose -f docker-compose.yml -f publish-route.yml up
#
# Lets nodes on other hosts join. HOSTLER_ROUTE_PORT takes another address:port.
services:
  master:
    ports:
      - "${HOSTLER_ROUTE_PORT:-0.0.0.0:8081}:8081"
