# HOSTLER_SECRETS=/etc/hostler docker compose -f docker-compose.yml -f secrets.yml up
#
# Takes the keys from the files admin, inference and cluster in that folder. User 10001 must be able to read them.
services:
  master:
    secrets: [admin, inference, cluster]
    environment:
      HOSTLER_ADMIN_TOKEN_FILE: /run/secrets/admin
      HOSTLER_INFERENCE_TOKEN_FILE: /run/secrets/inference
      HOSTLER_CLUSTER_TOKEN_FILE: /run/secrets/cluster
  node:
    secrets: [cluster]
    environment:
      HOSTLER_CLUSTER_TOKEN_FILE: /run/secrets/cluster

secrets:
  admin: {file: "${HOSTLER_SECRETS:?name the folder of keys}/admin"}
  inference: {file: "${HOSTLER_SECRETS:?}/inference"}
  cluster: {file: "${HOSTLER_SECRETS:?}/cluster"}
