"""Follows the manual's guides as a reader would, and fails where a command does not print what they show.

`python -m tests.support.guides GUIDE...` changes /run and /srv, so it must be given its own mount, network
and PID namespaces. In a guide's output, three dots match anything, and a number matches any number.
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests.fakes.hub import FakeHub
from tests.support.processes import until

HOSTS = {"gpu-1": "10.0.0.1", "gpu-2": "10.0.0.2", "gpu-3": "10.0.0.3", "laptop": "10.0.0.4"}
HUB = "10.0.0.254"
CERTIFICATE = r"-----BEGIN CERTIFICATE-----[^']*"
REPOSITORY = "bartowski/SmolLM2-135M-Instruct-GGUF"


@dataclass
class Step:
    host: str
    command: str
    shown: list = field(default_factory=list)


def steps_in(guide):
    for kind, path, body in re.findall(r"^```(\w+) ?(.*)\n((?s:.*?))^```", guide.read_text(), re.MULTILINE):
        if path:
            yield Step("gpu-1", f"cat >{path} <<'END'\n{body}END")
        elif kind == "console":
            steps = []
            for line in body.splitlines():
                if prompt := re.fullmatch(r"([\w-]*)\$ (.*)", line):
                    steps.append(Step(prompt[1] or "gpu-1", prompt[2]))
                elif steps[-1].command.count("'") % 2:
                    steps[-1].command += f"\n{line}"
                else:
                    steps[-1].shown.append(line)
            yield from steps


def plain(line):
    return re.sub(r"\d[\d,.]*( [kMG]B)?", "0", " ".join(line.split()))


def missing(shown, printed):
    """In any order, since which hosts load a model differs from run to run."""
    lines = [plain(line) for line in printed.splitlines()]

    def was_printed(line):
        pattern = ".*".join(re.escape(plain(part)) for part in line.split("..."))
        return any(re.fullmatch(pattern, each) for each in lines)

    return [line for line in shown if line and not was_printed(line)]


class Reader:
    """Has a terminal on each host, and remembers the last certificate and secrets that were printed."""

    def __init__(self):
        self.exports = dict.fromkeys(HOSTS, "")
        self.secrets = {}
        self.certificate = ""

    def follow(self, step):
        command = re.sub(r"hostler-(\w+)-\.\.\.", lambda secret: self.secrets[secret[1]], step.command)
        command = re.sub(CERTIFICATE, lambda _: self.certificate, command)
        if command.startswith("export "):
            self.exports[step.host] += f"{command}\n"
            return
        script = f"hostname {step.host}; export HOME=$PWD\n{self.exports[step.host]}{command}"
        output = Path("/run", f"output-{os.urandom(4).hex()}")
        with output.open("w") as file:
            process = subprocess.Popen(
                ["ip", "netns", "exec", step.host, "unshare", "--uts", "bash", "-c", script],
                cwd=folder_of(step.host),
                stdout=file,
                stderr=file,
            )
        try:
            if command == "hostler serve":
                until(lambda: not missing(step.shown, output.read_text()), 60)
            else:
                assert process.wait() == 0
        finally:
            print(f"{step.host}$ {command}\n{output.read_text()}", flush=True)
        printed = output.read_text()
        assert not missing(step.shown, printed), f"it did not print {missing(step.shown, printed)}"
        self.certificate = found[0] if (found := re.search(CERTIFICATE, printed)) else self.certificate
        self.secrets |= {each[1]: each[0] for each in re.finditer(r"hostler-(\w+)-\w{48}", printed)}


def folder_of(host):
    return Path("/srv", "hostler" if host == "gpu-1" else host)


def build_hosts():
    lines = [
        "mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /srv",
        f"ip link add lan type bridge; ip address add {HUB}/24 dev lan; ip link set lan up",
        "mkdir /srv/models /srv/notes /srv/node_modules",
        'cp "$HOSTLER_TEST_MODEL" /srv/models/SmolLM2-135M-Instruct.gguf',
        'cp "$HOSTLER_TEST_EMBEDDING_MODEL" /srv/models/all-MiniLM-L6-v2.gguf',
        "echo 'The staging database is db-7.' >/srv/notes/staging.md",
        "mount --bind tests/real/node_modules /srv/node_modules",  # where npx finds them with no registry
    ]
    for host, address in HOSTS.items():
        lines += [
            f"mkdir {folder_of(host)}; ip netns add {host}; ip -n {host} link set lo up",
            f"ip link add {host} master lan up type veth peer name eth0 netns {host}",
            f"ip -n {host} address add {address}/24 dev eth0; ip -n {host} link set eth0 up",
        ]
    subprocess.run(["bash", "-ec", "\n".join(lines)], check=True)


if __name__ == "__main__":
    build_hosts()
    with FakeHub(HUB) as hub:
        weights = Path(os.environ["HOSTLER_TEST_MODEL"]).read_bytes()
        hub.publish(REPOSITORY, {"SmolLM2-135M-Instruct-Q8_0.gguf": weights})
        os.environ.update(hub.env)
        reader = Reader()
        for guide in sys.argv[1:]:
            for step in steps_in(Path(guide)):
                reader.follow(step)
