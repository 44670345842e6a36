"""How a master proves that it has a cluster token, before a node sends one. Blocking.

Master and node each derive the same certificate authority from the token. The master issues itself a
certificate from it, and the node trusts that authority alone, so TLS does the proving.

The server name is derived from the token too. It tells the master which token's certificate to show
during a rotation. And a stranger, who lacks the name, is shown nothing to test guesses against.
"""

from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric import ec

from hostler_common.config.authority import CURVE, Authority
from hostler_common.config.certificates import KeyPair
from hostler_common.config.credentials import derive_key

# Anyone can derive this token's authority, so it proves nothing. A node whose own token is wrong uses
# it to give the master its node ID, and nothing else.
NO_TOKEN = ""

# A certificate is worth nothing once its token is dropped, and a host's clock may be wrong.
_ALWAYS = datetime(1970, 1, 2, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)


class TokenAuthority(NamedTuple):
    server_name: str
    authority: Authority

    def issue(self) -> KeyPair:
        return self.authority.issue([self.server_name], _ALWAYS)


@lru_cache(16)
def authority_of(token: str) -> TokenAuthority:
    derived = derive_key(token, "node route")
    name = f"{derived[31:39].hex()}.hostler.invalid"
    key = ec.derive_private_key(int.from_bytes(derived[:31]) + 1, CURVE)  # 31 bytes are always in its range
    return TokenAuthority(name, Authority.create(key, "Hostler cluster token", [name], _ALWAYS))
