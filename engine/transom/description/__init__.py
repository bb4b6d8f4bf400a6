"""The one description of a model and its cache. Every size follows from it, and it holds no tensor."""
