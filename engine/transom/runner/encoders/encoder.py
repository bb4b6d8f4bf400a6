"""What a vision encoder provides."""

from torch import nn


class Encoder(nn.Module):
    """From one image's pixels, channels last, and its patches' positions, to `[tokens, text hidden size]`.

    It is built from the checkpoint's whole transformers config, and its parts keep transformers' names.
    """

    renamed: tuple[tuple[str, str], ...] = ()  # prefixes as publishers save them, and as they are here
