"""The log, which the server's processes share."""

import logging


def start_logging() -> None:
    """Every process writes to one terminal, in one format."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    for name, level in (("transom", logging.INFO), ("transom_server", logging.INFO), ("uvicorn", logging.WARNING)):
        logging.getLogger(name).setLevel(level)
        logging.getLogger(name).addHandler(handler)
