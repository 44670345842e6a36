# HOSTLER_MASTER=10.0.0.5 HOSTLER_CLUSTER_TOKEN=... docker compose -f join.yml up
#
# A node on a further host. Add `-f nvidia.yml` for its GPUs.
name: hostler-node

services:
  node:
    extends: {file: docker-compose.yml, service: node}
    depends_on: !reset []
    environment:
      HOSTLER_MASTER: ${HOSTLER_MASTER:?give the address of the master}
      HOSTLER_CLUSTER_TOKEN: ${HOSTLER_CLUSTER_TOKEN:?give the cluster token}
      HOSTLER_CLUSTER_TOKEN_FILE: ""

volumes:
  cluster-key:
  cache:
  people:
