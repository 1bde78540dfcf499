"""Keeping a SQLite store to one machine at a time: its own locks fail on a shared disk."""

import os
import socket
import threading
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from runner.errors import UserError

RENEWAL_SECONDS = 10
EXPIRY_SECONDS = 120  # Past the minute for which NFS may show a file's old time.


class Lease:
    """Each user of the store keeps a file fresh, named for its machine, and removes it at the end.

    So a machine that died, or only changed its name, is in the way for two minutes at most.
    """

    def __init__(self, database: Path) -> None:
        self._database = database
        self._host = socket.gethostname()
        claims = database.with_name(f".{database.name}.users")
        self._claim = claims / f"{uuid.uuid4().hex}@{quote(self._host, safe='')}"
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def take(self) -> None:
        """Claim the store, or check that the claim still holds."""
        try:
            self._claim.parent.mkdir(parents=True, exist_ok=True)
            self._claim.touch()  # Before looking, so that of two machines one sees the other.
        except OSError as error:
            raise UserError(
                f"Cannot write in {self._database.parent} ({error.strerror}). "
                "Set tracking.uri to another store."
            ) from error
        now = self._claim.stat().st_mtime  # By the disk's clock, which all machines share.
        for claim in self._claim.parent.glob("*@*"):
            with suppress(FileNotFoundError):
                host = unquote(claim.name.partition("@")[2])
                if now - claim.stat().st_mtime > EXPIRY_SECONDS:
                    claim.unlink()
                elif host != self._host:
                    self._claim.unlink()
                    raise UserError(
                        f"{self._database} is in use on {host}, and SQLite is not safe from two "
                        "machines at once. Deliver from there, or once it has finished, or set "
                        "tracking.uri to a server."
                    )
        if not self._renewer.ident:
            self._renewer.start()

    def release(self) -> None:
        self._released.set()
        with suppress(OSError):
            self._claim.unlink()

    def _renew(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with suppress(OSError):
                os.utime(self._claim)
