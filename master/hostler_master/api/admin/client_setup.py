"""Tells a key's owner how each kind of client comes to trust the master's private CA. No I/O."""

from pydantic import BaseModel

_CA, _BUNDLE = "~/hostler-ca.pem", "~/hostler-bundle.pem"
# Where Debian, macOS and Red Hat keep the public authorities, which SSL_CERT_FILE would otherwise replace.
_PUBLIC = "/etc/ssl/certs/ca-certificates.crt /etc/ssl/cert.pem /etc/pki/tls/cert.pem"


class TrustStep(BaseModel):
    title: str
    text: str


def trust_steps(ca_pem: str) -> list[TrustStep]:
    steps = {
        "The master has its own certificate authority. Save that first": f"echo '{ca_pem.strip()}' > {_CA}",
        "To trust it in curl, and in clients written in Python or Go": (
            f"cat $(ls {_PUBLIC} 2>/dev/null) {_CA} > {_BUNDLE}\n"
            f"export SSL_CERT_FILE={_BUNDLE} CURL_CA_BUNDLE={_BUNDLE} REQUESTS_CA_BUNDLE={_BUNDLE}"
        ),
        "In clients that run on Node.js": f"export NODE_EXTRA_CA_CERTS={_CA}",
        "In Java": f"keytool -importcert -cacerts -alias hostler -file {_CA}",
        "In the hostler command": f"export HOSTLER_CA_FILE={_CA}",
        "In a browser or a desktop app": f"# import {_CA} as an authority, in its settings or the system's",
    }
    return [TrustStep(title=title, text=text) for title, text in steps.items()]
