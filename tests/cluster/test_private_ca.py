"""The HTTPS that `hostler init --master` sets up."""

import re
import socket
import ssl
import subprocess
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from cryptography import x509

from hostler_common.config.file import read_config
from hostler_common.config.private_ca import open_authority
from hostler_master.http.own_certificate import OwnCertificate
from tests.support.processes import Forked, free_port, status_and_output, until


def initialised(folder, *flags):
    status, printed = status_and_output("init", "--master", *flags, "--config", folder / "config.yaml")
    assert status == 0, printed
    return read_config(folder / "config.yaml").require_config()


def shown_certificate(server, ca_file, name):
    """By a handshake in memory. Raises ssl.SSLError."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = ssl.create_default_context(cafile=ca_file).wrap_bio(down, up, server_hostname=name)
    for end in (client, server.wrap_bio(up, down, server_side=True)) * 2:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return x509.load_der_x509_certificate(client.getpeercert(binary_form=True))


def test_a_new_master_serves_only_https_and_a_keys_owner_can_trust_it_as_told(fleet):
    router, port = fleet.router("master", "master"), free_port()
    initialised(router.folder)
    text = router.config.read_text().replace("0.0.0.0:8080", f"127.0.0.1:{port}")
    router.config.write_text(f"{text}  bind: 127.0.0.1:{free_port()}\n")
    router.process = Forked(router.config, fleet.timings, {}, router.folder / "log")
    until(lambda: "serving https://" in router.log)
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{port}/ping")
    status, printed = router.command("key", "add", "ann")
    assert status == 0 and "NODE_EXTRA_CA_CERTS" in printed and "keytool" in printed, printed
    steps = re.findall(r"(?m)^echo '[^']*'.*|^  (?:cat|export) .*", printed)
    script = "\n".join(
        [*steps, 'curl -sSf $OPENAI_BASE_URL/models -H "Authorization: Bearer $OPENAI_API_KEY"']
    )
    env = {"HOME": str(fleet.home), "PATH": "/usr/bin:/bin"}
    assert '"data"' in subprocess.check_output(["bash", "-c", script], env=env, text=True)


def test_plain_http_is_had_by_asking_and_a_config_that_exists_keeps_its_meaning(tmp_path):
    assert initialised(tmp_path, "--plain-http").scheme == initialised(tmp_path).scheme == "http"
    assert not (tmp_path / "tls").exists()


def test_the_authority_cannot_vouch_for_another_host(tmp_path):
    (tmp_path / "config.yaml").write_text("server: {tls: {private_ca: tls, names: 'Dev, 10.0.0.5'}}")
    config = read_config(tmp_path / "config.yaml").require_config()
    authority, now = open_authority(config), datetime.now(UTC)
    for name in ("dev", "10.0.0.5", "localhost", "bank.example", "bank.dev", "10.0.0.6"):
        (tmp_path / "forged.pem").write_bytes(b"".join(authority.issue([name], (now, now + timedelta(1)))))
        server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        server.load_cert_chain(tmp_path / "forged.pem")
        if name in authority.names:
            shown_certificate(server, config.ca_file, name)
        else:
            with pytest.raises(ssl.SSLCertVerificationError, match="subtree violation"):
                shown_certificate(server, config.ca_file, name)
    assert authority.names == ["dev", "10.0.0.5", "127.0.0.1", "localhost", "::1"]


async def test_the_certificate_is_renewed_under_the_same_authority(tmp_path):
    config, times = initialised(tmp_path), [datetime.now(UTC) - timedelta(days=100)]
    own = OwnCertificate(config, lambda: times[-1])
    with pytest.raises(ssl.SSLCertVerificationError, match="expired"):
        shown_certificate(own.context, config.ca_file, "localhost")
    times.append(datetime.now(UTC))
    await own.renew_if_due()
    renewed = shown_certificate(own.context, config.ca_file, socket.gethostname().lower())
    assert renewed.not_valid_after_utc > times[-1] + timedelta(days=80)


def test_a_name_that_the_authority_lacks_is_refused_with_the_remedy(fleet):
    router = fleet.router("master", "master", server={"tls": {"private_ca": "tls"}}).start()
    router.stop()
    router.launch(server={"tls": {"names": ["llm.example.com"]}})
    assert router.wait() == 1 and "does not cover llm.example.com; to make a new one" in router.log
    assert "does not cover llm.example.com" in router.command("check")[1]
