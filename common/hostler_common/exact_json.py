"""JSON that keeps every digit of every number."""

from decimal import Decimal

import msgspec

decode = msgspec.json.Decoder(float_hook=Decimal).decode
encode = msgspec.json.Encoder(decimal_format="number").encode
members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode  # an object, one level deep
