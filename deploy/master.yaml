# The master's config in its image. Its keys come from the environment.
server:
  bind: "0.0.0.0:8080"
mcp:
  enabled: true
cluster:
  role: "master"
  store_dir: "/data"
