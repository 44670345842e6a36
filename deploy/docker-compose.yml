# docker compose up --scale node=3
name: hostler

x-hardened: &hardened
  pull_policy: build  # or `up` would reuse an image that was built with other options
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-serving: &serving
  <<: *hardened
  restart: unless-stopped
  stop_grace_period: 16m  # a minute past limits.drain_timeout

x-master-build: &master-build
  context: ..
  dockerfile: deploy/Dockerfile
  target: master
  args: [BASE_IMAGE, LLAMA_IMAGE, NODEJS_IMAGE, OFFLINE, SEMANTIC]

services:
  # Writes random keys at the first start, and keeps them afterwards.
  keys:
    <<: *hardened
    build: *master-build
    command: hostler keys /keys/client/admin /keys/client/inference /keys/cluster/token
    network_mode: none
    healthcheck: {disable: true}
    volumes:
      - client-keys:/keys/client
      - cluster-key:/keys/cluster

  master:
    <<: *serving
    build: *master-build
    depends_on:
      keys: {condition: service_completed_successfully}
    environment:
      HOSTLER_ADMIN_TOKEN_FILE: /keys/client/admin
      HOSTLER_INFERENCE_TOKEN_FILE: /keys/client/inference
      HOSTLER_CLUSTER_TOKEN_FILE: /keys/cluster/token
      HOSTLER_OIDC_CLIENT_SECRET:
      HOSTLER_EXAMPLES_MODEL:
      HOSTLER_LEARN:
      HOSTLER_LOG_FORMAT:
      HF_ENDPOINT:
    ports:
      - "${HOSTLER_PORT:-127.0.0.1:8080}:8080"
    volumes:
      - client-keys:/keys/client:ro
      - cluster-key:/keys/cluster:ro
      - store:/data

  node:
    <<: *serving
    build:
      <<: *master-build
      target: node
    depends_on: [master]  # so that `down` drains the nodes first
    environment:
      HOSTLER_MASTER: master
      HOSTLER_CLUSTER_TOKEN_FILE: /keys/cluster/token
      HOSTLER_EMBEDDER:
      HOSTLER_EMBEDDING_MODEL: ${HOSTLER_EMBEDDING_MODEL:-sentence-transformers/all-MiniLM-L6-v2}
      HOSTLER_GPU_MEMORY:
      HOSTLER_LABELS:
      HOSTLER_NODE_ID:
      HOSTLER_LOG_FORMAT:
      HF_ENDPOINT:
      HF_TOKEN:
    volumes:
      - cluster-key:/keys/cluster:ro
      - ${HOSTLER_KCPPS:-./kcpps}:/kcpps:ro
      - ${HOSTLER_MODELS:-./models}:/models:ro
      - cache:/cache
      - people:/data/people

# Keys would cross the network in clear text, so a port with no address is published on loopback.
# private-ca.yml and certificate.yml serve HTTPS. For a proxy or a VPN, put an address in HOSTLER_PORT.
networks:
  default:
    driver_opts:
      com.docker.network.bridge.host_binding_ipv4: 127.0.0.1

volumes:
  client-keys:
  cluster-key:
  store:
  cache:
  people:
