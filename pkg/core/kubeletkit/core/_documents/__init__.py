"""YAML and JSON files that people write: loading them, and reading typed values from them."""

from kubeletkit.core._documents._fields import Fields
from kubeletkit.core._documents._load import load_document, load_documents, parse_documents

__all__ = ["Fields", "load_document", "load_documents", "parse_documents"]
