"""transformers' image processors. They import torch, so only the image worker loads this package."""
