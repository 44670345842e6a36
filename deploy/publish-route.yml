# docker compose -f docker-compose.yml -f publish-route.yml up
#
# Lets nodes on other hosts join. Without cluster.tls, keep this port on a private network.
services:
  master:
    ports:
      - "${HOSTLER_ROUTE_PORT:-8081}:8081"
