"""The inference paths that are relayed. No other path ever reaches a backend."""

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
EMBEDDING_PATHS = frozenset({EMBEDDINGS, "/api/embed", "/api/embeddings", "/api/extra/embeddings"})
TOKEN_COUNT_PATHS = frozenset(
    {"/api/extra/tokencount", "/v1/messages/count_tokens", "/v1/responses/input_tokens"}
)
KOBOLD_STREAM = "/api/extra/generate/stream"
KOBOLD_PATHS = frozenset(
    {"/api/v1/generate", KOBOLD_STREAM, "/api/extra/tokencount", "/api/extra/embeddings"}
)
OLLAMA_PATHS = frozenset({"/api/chat", "/api/generate", "/api/embed", "/api/embeddings"})
OLLAMA_MANAGING_PATHS = ("/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete")  # all refused
V1_PATHS = frozenset(
    {
        CHAT,
        COMPLETIONS,
        EMBEDDINGS,
        "/v1/responses",
        "/v1/responses/input_tokens",
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/v1/rerank",
        "/v1/reranking",
    }
)
RELAYED_PATHS = V1_PATHS | KOBOLD_PATHS | OLLAMA_PATHS
RERANK_PATHS = frozenset({"/v1/rerank", "/v1/reranking"})
GENERATION_PATHS = RELAYED_PATHS - EMBEDDING_PATHS - RERANK_PATHS - TOKEN_COUNT_PATHS
