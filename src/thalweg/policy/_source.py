"""Reading and rewriting a program's text. Nothing here runs it."""

import ast
import hashlib
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence

# A minus sign needs no brackets directly inside these.
_LOOSE = (
    ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.List, ast.Tuple, ast.Dict, ast.Call,
    ast.keyword, ast.arguments, ast.Compare, ast.IfExp,
)  # fmt: skip
# In these, a number's position is not reliable, or brackets would change its meaning.
_UNTOUCHED = (ast.JoinedStr, ast.pattern)


def parse(code: str) -> ast.Module | None:
    """Return the syntax tree, or None if there is none."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def digest(text: str) -> str:
    """Return a short hash of a text."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def tree_digest(code: str) -> str:
    """Return a hash of a program that ignores its comments and layout."""
    tree = parse(code)
    try:
        return digest(code if tree is None else ast.dump(tree))
    except (RecursionError, ValueError):
        return digest(code)


def without_main(code: str) -> str:
    """Drop ``if __name__ == "__main__":`` blocks, which no evaluation has run."""
    lines = code.encode(errors="backslashreplace").splitlines(keepends=True)
    for node in reversed(getattr(parse(code), "body", [])):
        match node:
            case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [right]), _, []):
                if isinstance(right, ast.Constant) and right.value == "__main__":
                    del lines[node.lineno - 1 : node.end_lineno]
    return b"".join(lines).decode().rstrip() + "\n"


class Constants:
    """The float literals of a program that parses, each with its minus sign.

    Example:
        >>> constants = Constants("y = -0.5 * x + 2.0 ** 3  # 1.5 stays")
        >>> constants.values
        [-0.5, 2.0]
        >>> constants.write([0.123456, -1])
        'y = 0.1235 * x + (-1.0) ** 3  # 1.5 stays'
    """

    def __init__(self, code: str) -> None:
        # The tree counts columns in bytes.
        text = code.encode()
        starts = [0, 0, *itertools.accumulate(map(len, text.splitlines(keepends=True)))]
        found = []
        for node, value, bare in _literals(parse(code) or ast.Module([], [])):
            end = starts[node.end_lineno or 0] + (node.end_col_offset or 0)
            found.append((starts[node.lineno] + node.col_offset, end, value, bare))
        found.sort()
        self.values: list[float] = [value for _, _, value, _ in found]
        self._bare: list[bool] = [bare for _, _, _, bare in found]
        edges = [0, *(edge for begin, end, _, _ in found for edge in (begin, end)), len(text)]
        self._between = [text[a:b].decode() for a, b in zip(edges[::2], edges[1::2], strict=True)]

    def write(self, values: Sequence[float]) -> str:
        """Return the program with other values, to 4 significant digits."""
        parts = []
        for before, value, bare in zip(self._between, values, self._bare, strict=False):
            number = repr(float(f"{value:.4g}") + 0.0)
            # "return-1.5" must not become "return1.5".
            gap = " " if before[-1:].isalpha() else ""
            parts += [before, gap, number if bare or number[0] != "-" else f"({number})"]
        return "".join([*parts, self._between[-1]])


def _literals(tree: ast.AST) -> Iterator[tuple[ast.expr, float, bool]]:
    """Yield each literal with its value, and whether a negative one can do without brackets."""
    parents = [tree]
    while parents:
        parent = parents.pop()
        for node in ast.iter_child_nodes(parent):
            match node:
                case ast.Constant(float(size)):
                    value = size
                case ast.UnaryOp(ast.USub(), ast.Constant(float(size))):
                    value = -size
                case _:
                    parents += [] if isinstance(node, _UNTOUCHED) else [node]
                    continue
            bare = isinstance(parent, _LOOSE)
            if isinstance(parent, ast.BinOp):
                bare = node is parent.left and not isinstance(parent.op, ast.Pow)
            if math.isfinite(value):
                yield node, value, bare
