"""Finding and merging kubeconfigs, by the rules of client-go's `clientcmd`.

The first file to set `current-context`, or to define a name, wins, and entries are never mixed.
Each entry remembers its file, since its paths are relative to that.
"""

import base64
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kubeletkit.core import StrPath, UsageError
from kubeletkit.internal.documents import Fields, load_documents
from kubeletkit.internal.kube.credentials import Pem

log = logging.getLogger(__name__)

MAX_BYTES = 64 << 20
_KEYS = {
    "context": "cluster user namespace extensions",
    "cluster": """server tls-server-name insecure-skip-tls-verify certificate-authority
        certificate-authority-data proxy-url disable-compression extensions""",
    "user": """client-certificate client-certificate-data client-key client-key-data token tokenFile
        as as-uid as-groups as-user-extra username password auth-provider exec extensions""",
}


@dataclass(frozen=True)
class Entry:
    """A context, a cluster or a user."""

    fields: Fields
    file: Path

    def path(self, written: str) -> Path:
        return Path(os.path.abspath(self.file.parent / written))

    def pem(self, key: str) -> Pem:
        """The file at `key` or the content at `key`-data. Empty if there is neither."""
        file, data = self.fields.text(key, ""), self.fields.parsed(f"{key}-data", _base64, b"")
        if file and data:
            raise self.fields.error(key, f"{key}-data and {key} are both specified")
        if not file:
            return data
        if not os.access(path := self.path(file), os.R_OK):
            raise self.fields.error(key, f"unable to read {path}")
        return path


@dataclass
class Kubeconfig:
    files: list[Path]
    current_context: str = ""
    entries: dict[tuple[str, str], Entry] = field(default_factory=dict)

    def __str__(self) -> str:
        return os.pathsep.join(map(str, self.files))

    def entry(self, kind: str, name: str) -> Entry:
        if (found := self.entries.get((kind, name))) is None:
            raise UsageError(f"{kind} {name!r} does not exist in {self}")
        for key in sorted(set(found.fields) - set(_KEYS[kind].split())):
            log.warning("%s", found.fields.error(repr(key), "unknown key; kubectl ignores it too"))
        return found


def load_kubeconfig(explicit: StrPath | None, environ: Mapping[str, str]) -> Kubeconfig:
    """The file `explicit`, or else those in `$KUBECONFIG`, or else the one in the home folder."""
    given = os.fspath(explicit or "")
    if given and (os.pathsep not in given or os.path.exists(given)):
        return _merge(Kubeconfig([Path(given)]), [Path(given)])
    if listed := given or environ.get("KUBECONFIG"):
        files = [Path(name) for name in dict.fromkeys(listed.split(os.pathsep)) if name]
    else:
        files = [Path(os.path.expanduser("~/.kube/config"))]
    return _merge(Kubeconfig(files), filter(Path.exists, files))


def _merge(config: Kubeconfig, files: Iterable[Path]) -> Kubeconfig:
    for file in files:
        for document in load_documents(file, max_bytes=MAX_BYTES)[:1]:
            fields = Fields(document, str(file))
            for key, expected in (("kind", "Config"), ("apiVersion", "v1")):
                if fields.text(key, ""):
                    fields.choice(key, [expected])
            config.current_context = config.current_context or fields.text("current-context", "")
            config.entries = _entries(fields, file) | config.entries
    return config


def _entries(fields: Fields, file: Path) -> dict[tuple[str, str], Entry]:
    entries = {}
    for kind in _KEYS:
        for item in fields.sections(f"{kind}s"):
            name = item.text("name", "")
            if (kind, name) in entries:
                raise item.error("name", f"duplicate name {name!r}")
            entries[kind, name] = Entry(item.section(kind), file)
    return entries


def _base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise ValueError("illegal base64 data") from None
