"""A certificate authority, which issues certificates for TLS servers. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from ipaddress import ip_address, ip_network

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from hostler_common.config.certificates import KeyPair

CURVE = ec.SECP256R1()

Period = tuple[datetime, datetime]


@dataclass(frozen=True)
class Authority:
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def create(
        cls, key: ec.EllipticCurvePrivateKey, title: str, names: Sequence[str], period: Period
    ) -> "Authority":
        """Clients refuse whatever it signs for a name or an address outside `names`."""
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, title)])
        usage = x509.KeyUsage(
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=True,
            crl_sign=True,
            encipher_only=False,
            decipher_only=False,
        )
        builder = (
            _builder(subject, subject, key, period)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(_constraints(names), critical=True)
        )
        return cls(key, builder.sign(key, hashes.SHA256()))

    @property
    def pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    @property
    def names(self) -> list[str]:
        return names_in(self.pem)

    def issue(self, names: Sequence[str], period: Period) -> KeyPair:
        """Issues a server certificate, with a new key of its own."""
        key = ec.generate_private_key(CURVE)
        subject = x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "Hostler")])
        issuer_key = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        builder = (
            _builder(subject, self.certificate.subject, key, period)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.SubjectAlternativeName(map(_general_name, names)), critical=False)
            .add_extension(issuer_key, critical=False)
        )
        certificate = builder.sign(self.key, hashes.SHA256())
        return KeyPair(key_pem(key), certificate.public_bytes(serialization.Encoding.PEM))


def names_in(authority_pem: bytes) -> list[str]:
    """Returns the names and addresses that an authority is limited to."""
    extensions = x509.load_pem_x509_certificate(authority_pem).extensions
    permitted = extensions.get_extension_for_class(x509.NameConstraints).value.permitted_subtrees
    return [str(name.value).partition("/")[0] for name in permitted or ()]


def key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, period: Period
) -> x509.CertificateBuilder:
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *period)
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _constraints(names: Sequence[str]) -> x509.NameConstraints:
    permitted = [
        x509.IPAddress(ip_network(name.value)) if isinstance(name, x509.IPAddress) else name
        for name in map(_general_name, names)
    ]
    # A permitted name covers all names under it, which for a host called `dev` or `ai` are other people's.
    beneath = [x509.DNSName(f".{name}") for name in names if _may_be_top_level(name, names)]
    return x509.NameConstraints(permitted, beneath or None)


def _may_be_top_level(name: str, names: Sequence[str]) -> bool:
    is_ours = name == "localhost" or any(other.endswith(f".{name}") for other in names)
    return name.isalpha() and not is_ours
