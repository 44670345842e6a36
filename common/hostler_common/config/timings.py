"""The timers that tests shorten. They are no settings, and the manual states their values."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timings:
    """All are in seconds."""

    folder_scan: float = 1
    file_settle: float = 1  # A large file is hashed once it has been unchanged for this long.
    sandbox_check: float = 1
    external_probe: float = 2
    heartbeat: float = 2.5
    node_silence: float = 8  # After this, a node counts as down.
    reauth_grace: float = 5  # A node that is reloaded just after its master has this long to change tokens.
    rejoin: float = 5  # After a master starts, a request waits this long for its model's nodes.
    settle: float = 10  # After a master starts, running nodes have this long before they count as gone.
    replace_grace: float = 4  # A node has this long to connect again before its kept replicas move.
    lone_store_poll: float = 5  # With no other master, a poll only saves usage and notices a lost store.
    session: float = 12 * 3600
    authorization_code: float = 60
    access_token: float = 3600
    stop_request: float = 2  # A child has this long to end after it was asked, before all get SIGTERM.
    stop_term: float = 5  # After SIGTERM, they have this long before SIGKILL.
