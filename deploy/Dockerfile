# Two targets, `master` and `node`. The context is the repository's root.
ARG BASE_IMAGE=python:3.11-slim
ARG LLAMA_IMAGE=ghcr.io/ggml-org/llama.cpp:server
ARG NODEJS_IMAGE=node:22-slim

FROM ${BASE_IMAGE} AS source
# With OFFLINE set, every package must be in deploy/wheels.
ARG OFFLINE
COPY deploy/wheels /wheels
RUN python -m pip install --no-cache-dir --find-links /wheels ${OFFLINE:+--no-index} --target /tools uv
COPY pyproject.toml README.md LICENSE /src/
COPY common /src/common
COPY master /src/master
COPY node /src/node
COPY cli /src/cli


FROM source AS master-build
ARG OFFLINE
RUN /tools/bin/uv venv /opt/hostler --python python \
 && /tools/bin/uv pip install --python /opt/hostler --compile-bytecode \
      --find-links /wheels ${OFFLINE:+--no-index} "/src[postgres]"

FROM ${BASE_IMAGE} AS master
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 hostler \
 && install -d -o hostler /data /keys/client /keys/cluster /keys/database
COPY --from=master-build /opt/hostler /opt/hostler
COPY deploy/master.yaml /etc/hostler/config.yaml
ENV PATH=/opt/hostler/bin:$PATH HOSTLER_CONFIG=/etc/hostler/config.yaml
USER hostler
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=10s --start-period=30s CMD ["hostler", "health"]
CMD ["hostler", "serve"]


FROM ${NODEJS_IMAGE} AS nodejs

FROM ${LLAMA_IMAGE} AS node-build
ARG OFFLINE
# With SEMANTIC set, the image also has sentence-transformers, on the CPU.
ARG SEMANTIC
COPY --from=source /tools/bin/uv /usr/local/bin/
COPY --from=source /wheels /wheels
COPY --from=source /src /src
# llama.cpp's images have no Python. uv fetches one, unless deploy/wheels has an archive of one.
RUN export UV_PYTHON_INSTALL_DIR=/opt/hostler/python ${OFFLINE:+UV_PYTHON_DOWNLOADS=never} \
 && for archive in /wheels/cpython-*.tar.gz; do \
      [ ! -f "$archive" ] || { mkdir -p /opt/hostler && tar -xzf "$archive" -C /opt/hostler; } || exit; \
    done \
 && { PATH=/opt/hostler/python/bin:$PATH uv venv --allow-existing /opt/hostler --python ">=3.11,<3.14" \
      || { echo "LLAMA_IMAGE has no Python 3.11 to 3.13, and none could be fetched;" \
                "put a cpython-*-install_only.tar.gz in deploy/wheels" >&2; exit 1; }; } \
 && uv pip install --python /opt/hostler --compile-bytecode \
      --find-links /wheels ${OFFLINE:+--no-index} "/src[onnx]" ${SEMANTIC:+--torch-backend cpu sentence-transformers}

FROM ${LLAMA_IMAGE} AS node
RUN useradd --uid 10001 --create-home hostler \
 && install -d -o hostler /data /cache /keys/cluster \
 && install -d -o hostler -m 700 /data/people
COPY --from=nodejs /usr/local /opt/nodejs
COPY --from=source /tools/bin/uv /tools/bin/uvx /usr/local/bin/
COPY --from=node-build /opt/hostler /opt/hostler
COPY deploy/node.yaml /etc/hostler/config.yaml
ENV PATH=/opt/hostler/bin:/app:$PATH:/opt/nodejs/bin \
    LD_LIBRARY_PATH=/app${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
    HOSTLER_CONFIG=/etc/hostler/config.yaml \
    HF_HOME=/cache/huggingface LLAMA_CACHE=/cache/llama UV_CACHE_DIR=/cache/uv NPM_CONFIG_CACHE=/cache/npm
USER hostler
WORKDIR /data
HEALTHCHECK --interval=10s --timeout=10s --start-period=30s CMD ["hostler", "health"]
ENTRYPOINT []
CMD ["hostler", "serve"]
