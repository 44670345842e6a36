# HOSTLER_GPUS=0,1 docker compose -f docker-compose.yml -f nvidia.yml up
#
# Scaled copies of a service are all given the same devices, and would each fill them.
# So a GPU host runs one node, which hands out the host's GPUs to its models.
services:
  node:
    container_name: hostler-gpu-node  # with a fixed name, --scale is refused
    image: ${COMPOSE_PROJECT_NAME}-node-nvidia  # so that it is never the CPU's image
    build:
      args:
        LLAMA_IMAGE: ${LLAMA_IMAGE:-ghcr.io/ggml-org/llama.cpp:server-cuda}
    environment:
      HOSTLER_GPUS: ${HOSTLER_GPUS:?list the GPUs to hand out, such as 0,1}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, compute, utility]}  # utility brings NVML
