# Every section that tensors-router reads, for one of its slaves.
security: {profile: secure}
server:
  bind: "0.0.0.0:8080"
  allowed_cidrs: ["10.0.0.0/8", "::1/128"]
auth:
  inference_keys: ["i-key"]
  admin_keys: ["a-key"]
models:
  config_dir: ./kcpps
  startup_model: ""
  file_roots: [/srv/models]
  shared_dir: ""
  hash_workers: 1
  concurrent_asset_transfers: 2
backend: {mode: kobold}
mcp: {enabled: false, directory: ./mcp}
kobold:
  backend_url: "http://127.0.0.1:5001"
  embeddings_backend_url: "http://127.0.0.1:0"
  binary_path: ./bin/kobold/koboldcpp
  data_dir: ./data
  multiuser: 1
  quiet: true
  skip_launcher: true
  no_model: true
  hide_window: true
  extra_args: []
llama:
  backend_url: "http://127.0.0.1:5002"
  embeddings_backend_url: "http://127.0.0.1:0"
  binary_path: ./bin/llama/llama-server
  data_dir: ./data/llama
  hide_window: true
  extra_args: []
cluster:
  role: slave
  node_id: gpu-2
  public_url: "http://10.0.0.2:8080"
  master_url: "http://10.0.0.1:8080"
  slave_urls: []
  token: c-key
  store_dir: ./router-store
  sync_interval: 60s
  health_interval: 15s
  control_timeout: 30s
  sync_concurrency: 4
limits:
  max_control_body_mb: 8
  replay_buffer_mb: 64
  selector_scan_mb: 64
  memory_budget_mb: 2048
  max_stream_request_gb: 32
  max_stream_response_gb: 32
  drain_timeout: 1h30m
logging: {enabled: true}
updates: {enabled: false}
downloader: {enabled: false}
analytics: {enabled: false}
sdcpp: {extra_args: []}
whispercpp: {extra_args: []}
vllm: {data_dir: ./data/vllm}
