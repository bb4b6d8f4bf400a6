"""Which page holds each block of each known prefix. Blocks are matched by their tokens, never by a hash alone."""

from array import array
from collections.abc import Hashable, Sequence

from transom.protocol.request import Request, Span
from transom_kernels.geometry import BLOCK_TOKENS


class Node:
    """A block of tokens, after all the blocks above it. Its page also holds the earlier blocks of the same run."""

    __slots__ = ("children", "digest", "key", "pages", "parent")

    def __init__(self, parent: "Node | None", key: Hashable) -> None:
        self.parent = parent
        self.key = key
        self.children: dict[Hashable, Node] = {}
        self.pages: dict[str, int] = {}  # by kind
        self.digest: int = hash((parent and parent.digest, key))  # guides eviction only

    def child(self, key: Hashable) -> "Node":
        if key not in self.children:
            self.children[key] = Node(self, key)
        return self.children[key]


def block_key(tokens: "array[int]", spans: Sequence[Span], index: int) -> bytes:
    """Every span's tokens look alike, so the block in which one starts also holds its digest."""
    key = tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS].tobytes()
    for span in spans:
        if span.start // BLOCK_TOKENS == index:
            key += b"%d %s" % (span.start, span.digest)
    return key


class PrefixIndex:
    """A trie of blocks. A node lives for as long as it, or one below it, has a page."""

    def __init__(self) -> None:
        self.root = Node(None, None)  # its children are scopes, and theirs are first blocks
        self._nodes: dict[int, list[Node]] = {}  # those that each page serves, in order

    def __contains__(self, page: int) -> bool:
        return page in self._nodes

    def match(self, request: Request, tokens: "array[int]", limit: int) -> list[Node]:
        """The known blocks among the first `limit` tokens."""
        path = []
        node = self.root.children.get(request.scope)
        for index in range(limit // BLOCK_TOKENS):
            node = node and node.children.get(block_key(tokens, request.spans, index))
            if node is None:
                break
            path.append(node)
        return path

    def assign(self, node: Node, kind: str, page: int) -> int | None:
        """Point a node at a page. Return the page that this displaces, if any."""
        old = node.pages.get(kind)
        if old == page:
            return None
        node.pages[kind] = page
        self._nodes.setdefault(page, []).append(node)
        if old is not None:
            self._nodes[old].remove(node)
            if not self._nodes[old]:
                del self._nodes[old]
        return old

    def forget(self, page: int, kind: str) -> int:
        """Return the digest of the page's last block."""
        nodes = self._nodes.pop(page)
        for node in nodes:
            del node.pages[kind]
            while node.parent and not (node.pages or node.children) and node.parent.children.get(node.key) is node:
                del node.parent.children[node.key]
                node = node.parent
        return nodes[-1].digest
