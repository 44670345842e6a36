# A node's config in its image. Its master, token and GPUs come from the environment.
# /data is no volume, so each container's generated files are its own. /data/people is one.
models:
  config_dir: "/kcpps"
  from_master: "hub"
  cache_dir: "/cache/models"  # a volume, so a host's containers fetch each file once
backend:
  mode: "llama_sdcpp"
mcp:
  enabled: true
  host: "node"
  directory: "/data/mcp"
cluster:
  role: "node"
  store_dir: "/data"
