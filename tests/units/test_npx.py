import asyncio

import pytest

from hostler_mcp import npx
from hostler_mcp.definition import ServerConfig


def server(line):
    command, *args = line.split(",")
    return ServerConfig("S", "stdio", command, args)


@pytest.mark.parametrize(
    ("line", "package"),
    [
        ("npx,-y,@scope/files@latest,/srv/code", "@scope/files@latest"),
        ("/usr/local/bin/npx,--yes,--quiet,files", "files"),
        ("npx,-p,files,serve-files", "files"),
        ("cmd,/c,npx.cmd,-y,files", "files"),
        ("sh,-c,cd /srv && npx -y files .", "files"),
        ("npm,exec,-y,--,files", "files"),
        ("uvx,files", ""),
        ("node,/home/a/.npm/_npx/1/files.js,/srv", ""),
    ],
)
def test_the_package_is_found_as_people_write_the_command(line, package):
    assert npx.npx_package(server(line)) == package


async def test_after_a_failed_start_one_more_goes_alone_and_a_silent_one_is_given_up_on(monkeypatch):
    monkeypatch.setattr(npx, "INSTALL_SECONDS", 0.01)
    starts, files, entered, all_in = npx.NpxStarts(), server("npx,files"), [], asyncio.Barrier(3)

    async def start_and_stay_silent(name):
        async with starts.turn(files):
            entered.append(name)
            asyncio.get_running_loop().call_soon(entered.append, "pause")
            await all_in.wait()

    async with starts.turn(files):
        stopped, *waiting = [asyncio.create_task(start_and_stay_silent(name)) for name in "xabc"]
        await asyncio.sleep(0)
        stopped.cancel()
        assert entered == []
    await asyncio.wait_for(asyncio.gather(*waiting), 10)
    assert entered == ["a", "pause", "b", "c", "pause", "pause"]
