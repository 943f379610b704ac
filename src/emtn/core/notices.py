"""Warnings with machine-readable codes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Notice:
    """A warning. `code` is stable between releases; `message` is human-readable and may change."""

    code: str
    message: str


class EmtnWarning(UserWarning):
    """A notice from a call that returns no result, such as `save`."""

    def __init__(self, notice: Notice) -> None:
        super().__init__(notice)
        self.notice = notice

    def __str__(self) -> str:
        return self.notice.message
