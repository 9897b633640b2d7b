"""YAML and JSON files that people write: loading them, and reading typed values from them."""

from kubeletkit.internal.documents.fields import Fields
from kubeletkit.internal.documents.load import load_document, load_documents, parse_documents

__all__ = ["Fields", "load_document", "load_documents", "parse_documents"]
