"""Seeds that depend on what is drawn, never on the order of the draws."""

import hashlib


def derive_seed(*parts: str | int) -> int:
    """The first 8 bytes of the SHA-256 of the parts joined by `|`, with the top bit cleared."""
    digest = hashlib.sha256("|".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "big") & (2**63 - 1)


def derive_noise_seed(seed: int, case: str, member: int) -> int:
    return derive_seed("brats-validation-noise-v1", seed, case, member)


def derive_mask_seed(seed: int, case: str, epoch: int, slot: int) -> int:
    return derive_seed("mask-v1", seed, case, epoch, slot)
