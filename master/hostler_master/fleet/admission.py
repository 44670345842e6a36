"""Which nodes may be connected, by the config as it is now. No I/O."""

from hostler_common.config.credentials import matches_any, peer_is_allowed, token_proof
from hostler_common.config.settings import Config
from hostler_master.fleet.replicas import NodeConnection

WRONG_TOKEN = "cluster.token differs from the master's"


def address_refusal(config: Config, host: str) -> str:
    is_allowed = peer_is_allowed(host, config.server.allowed_cidrs)
    return "" if is_allowed else f"{host} is outside the master's server.allowed_cidrs"


def accepts_token(config: Config, token: str) -> bool:
    return matches_any(token.encode(), [accepted.encode() for accepted in config.cluster.token])


def reason_to_disconnect(config: Config, node: NodeConnection, joined_with: str) -> str:
    """Returns why a node may no longer be connected, if so.

    A node stays on its connection through a rotation, by proving that it holds the new token.
    """
    proofs = node.snapshot.token_proofs
    has_token = accepts_token(config, joined_with) or any(
        matches_any(token_proof(token, node.instance), proofs) for token in config.cluster.token
    )
    return address_refusal(config, node.address) or ("" if has_token else WRONG_TOKEN)
