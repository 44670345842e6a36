"""Runs a real coding agent, set up by pasting what `hostler key add` prints, in an empty home."""

import os
import re
import shlex
import subprocess
from pathlib import Path

TASK = "Write done.txt, and then call the tool whoami."
COMMANDS = {
    "Claude Code": ["claude", "-p", TASK, "--allowedTools", "Bash", "mcp__hostler"],
    "Codex": [
        *("codex", "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"),
        *("-c", "check_for_update_on_startup=false", "-c", "analytics.enabled=false"),
        *("-c", "feedback.enabled=false", "-c", 'approval_policy="never"', TASK),
    ],
    "OpenCode": ["opencode", "run", TASK],
    "Qwen Code": ["qwen", "--approval-mode", "yolo", "-p", TASK],
    "Aider": [
        *("aider", "--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-git"),
        *("--yes-always", "--message", TASK, "done.txt"),
    ],
}
NO_TELEMETRY = {
    **dict.fromkeys(("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DO_NOT_TRACK"), "1"),
    **dict.fromkeys(("DISABLE_AUTOUPDATER", "DISABLE_ERROR_REPORTING"), "1"),
    **{
        f"OPENCODE_DISABLE_{name}": "1"
        for name in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    },
    "QWEN_TELEMETRY_ENABLED": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
# Qwen Code has no variable for these two.
QWEN_SYSTEM = '{"general": {"enableAutoUpdate": false}, "privacy": {"usageStatisticsEnabled": false}}'


def has_only_loopback():
    return [line.split(":")[0].strip() for line in Path("/proc/net/dev").read_text().splitlines()[2:]] == [
        "lo"
    ]


def run_agent(agent, settings, home, folders, seconds=120):
    """`settings` are those of a new key, and `folders` hold the programs. It works in `home`/project."""
    assert has_only_loopback(), "run this as `unshare --net sh -c 'ip link set lo up; pytest -m agents'`"
    (work := home / "project").mkdir(parents=True)
    (qwen_system := home / "qwen-system.json").write_text(QWEN_SYSTEM)
    lines = []
    for step in (step for step in settings if re.match(rf"For {agent}(,|$)", step["title"])):
        if named := re.search(r"~/(\S+)", step["title"]):
            (home / named[1]).parent.mkdir(parents=True, exist_ok=True)
            (home / named[1]).write_text(step["text"])
        else:
            lines.append(step["text"])
    path = os.pathsep.join([*map(str, folders), "/usr/bin", "/bin"])
    return subprocess.run(
        ["bash", "-ec", "\n".join([*lines, f"exec {shlex.join(COMMANDS[agent])}"])],
        cwd=work,
        env={
            "HOME": str(home),
            "PATH": path,
            "QWEN_CODE_SYSTEM_SETTINGS_PATH": str(qwen_system),
            **NO_TELEMETRY,
        },
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=seconds,
    )
