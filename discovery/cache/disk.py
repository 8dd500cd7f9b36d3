"""Snapshots on disk, for a process that starts while its registry is down. No fault here is fatal."""

import contextlib
import hashlib
import logging
import os
import tempfile
import time
from pathlib import Path
from typing import Literal

import msgspec
import platformdirs

from discovery.model import Policy, ServiceInstance, Snapshot
from discovery.settings import Settings
from discovery.url import RegistryUrl

logger = logging.getLogger("discovery.cache")


class _File(msgspec.Struct):
    format: Literal[1]
    service_id: str
    instances: tuple[ServiceInstance, ...]
    policy: Policy


class DiskCache:
    """One private file for each service. Its modification time is when the registry last confirmed it."""

    def __init__(self, url: RegistryUrl, settings: Settings) -> None:
        root = Path(settings.cache_dir or platformdirs.user_cache_dir("discovery-commons")).expanduser()
        # The whole URL, with namespace and credentials: nobody reads what another login was shown.
        self._folder = root / _digest(msgspec.json.encode(url, order="sorted"))
        self._max_age = settings.cache_max_age
        self._warned = False

    def load(self, service_id: str) -> Snapshot | None:
        return self._read(self._path(service_id))

    def services(self) -> list[str]:
        with contextlib.suppress(OSError):
            return [found.service_id for found in map(self._read, self._folder.glob("*.json")) if found]
        return []

    def save(self, snapshot: Snapshot) -> None:
        path = self._path(snapshot.service_id)
        try:
            if snapshot.known:
                self._write(path, _File(1, snapshot.service_id, snapshot.all_instances, snapshot.policy))
            else:
                path.unlink(missing_ok=True)
        except OSError as error:
            if not self._warned:
                self._warned = True
                logger.warning("cannot keep snapshots in %s; set cache_dir: %s", self._folder, error)

    def _write(self, path: Path, content: _File) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=self._folder, suffix=".tmp")
        try:
            with open(descriptor, "wb") as file:
                file.write(msgspec.json.encode(content))
            os.replace(temporary, path)
        except OSError:
            os.unlink(temporary)
            raise

    def _read(self, path: Path) -> Snapshot | None:
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                # In a shared folder, another user's file could send our calls anywhere.
                foreign = hasattr(os, "geteuid") and status.st_uid not in (os.geteuid(), 0)
                if foreign or time.time() - status.st_mtime > self._max_age:
                    return None
                saved = msgspec.json.decode(file.read(), type=_File)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, msgspec.MsgspecError) as error:
            logger.warning("ignored the snapshot %s: %s", path, error)
            return None
        return Snapshot(service_id=saved.service_id, all_instances=saved.instances, policy=saved.policy)

    def _path(self, service_id: str) -> Path:
        return self._folder / f"{_digest(service_id.encode())}.json"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
