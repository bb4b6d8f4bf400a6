"""What is installed."""

from importlib.metadata import PackageNotFoundError, version


def installed_version(package: str = "transom") -> str:
    """Read without importing the package. A source tree that was never installed has none."""
    try:
        return version(package)
    except PackageNotFoundError:
        return "unknown"
