"""Signed lines from the harness. The candidate can write to the same pipe, but has no key to sign with."""

from _blake2 import blake2b  # hashlib would load OpenSSL, for each program.


def sign(message: str, key: bytes) -> bytes:
    return b"\n%b %b\n" % (message.encode(), blake2b(message.encode(), key=key, digest_size=16).hexdigest().encode())


def signed_messages(output: bytes, key: bytes) -> list[str]:
    messages = [(line, line[:-33].decode(errors="replace")) for line in output.split(b"\n") if 33 < len(line) < 99]
    return [message for line, message in messages if sign(message, key).strip() == line]
