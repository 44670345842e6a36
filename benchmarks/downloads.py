"""A download from a hub on loopback that limits each connection, as a CDN does, beside one of curl's.

python -m benchmarks.downloads
"""

import os
import subprocess
import time

from benchmarks.report import command_line, hardware, print_table
from benchmarks.rig import new_fleet
from hostler_common.sizes import MB
from tests.fakes.hub import FakeHub
from tests.support.processes import until


def main():
    parser = command_line(__doc__)
    parser.add_argument("--megabytes", type=int, default=512)
    parser.add_argument("--rate", type=float, default=40, help="of one connection, in MB/s")
    options = parser.parse_args()
    print(hardware())
    size = options.megabytes * MB
    with FakeHub() as hub, new_fleet() as fleet:
        hub.on_request = lambda start, end: time.sleep((end - start) / MB / options.rate)
        hub.publish("acme/m", {"m.gguf": b"GGUF" + os.urandom(size - 4)})
        router = fleet.standalone(env=hub.env)
        began, at_rest = time.perf_counter(), router.memory()[0]
        router.write_model("m.model.yaml", {"weights": "hf:acme/m/m.gguf"})
        until(lambda: router.rows(available=True), 600)
        ours, rise, began = time.perf_counter() - began, router.memory()[1] - at_rest, time.perf_counter()
        url, output = f"{hub.url}/acme/m/resolve/main/m.gguf", fleet.home / "m.gguf"
        subprocess.run(
            ["curl", "-sSfL", "--noproxy", "*", "-r", f"0-{size - 1}", "-o", output, url], check=True
        )
        theirs = time.perf_counter() - began
    print_table(
        ["Hostler, until it is served, s", "curl, s", "ratio", "the node's rise, MB"],
        [[f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}", f"{rise:.0f}"]],
    )


if __name__ == "__main__":
    main()
