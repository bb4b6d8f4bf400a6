"""The HTTP routes. Each protocol is a translation to one request and from one stream of outputs."""
