"""The exceptions of the operator path."""


class InplaceError(RuntimeError):
    """A destination can't take the result. Nothing was written."""


class FallbackError(RuntimeError):
    """Under ``strict=True``, a call would have been computed by torch. Nothing was written."""


class Unsupported(Exception):
    """No kernel can take a call. torch then computes it, or refuses it in its own words."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail


def require(condition: object, detail: str) -> None:
    if not condition:
        raise Unsupported("unimplemented", detail)
