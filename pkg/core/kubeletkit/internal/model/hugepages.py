"""Huge pages as resources: one named `hugepages-<size>` for each page size, counted in bytes."""

from collections.abc import Mapping

from kubeletkit.core import Quantity

PREFIX = "hugepages-"


def resource_name(page_size: int) -> str:
    return f"{PREFIX}{Quantity.from_bytes(page_size)}"


def total_bytes(pages: Mapping[int, int]) -> int:
    """Of so many pages of each size."""
    return sum(size * count for size, count in pages.items())


def is_memory(resource: str) -> bool:
    """Whether it is ordinary memory or huge pages."""
    return resource == "memory" or _is_huge(resource)


def by_page_size(resources: Mapping[str, Quantity]) -> dict[int, int]:
    """The bytes of huge pages among `resources`, by the bytes in a page."""
    return {
        Quantity(resource.removeprefix(PREFIX)).value: amount.value
        for resource, amount in resources.items()
        if _is_huge(resource)
    }


def _is_huge(resource: str) -> bool:
    return resource.startswith(PREFIX) and "/" not in resource
