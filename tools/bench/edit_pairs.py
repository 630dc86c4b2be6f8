"""A seeded generator of two independent edits of one module, with the right merge known by construction.

A module is a tree of statements, each with an identity that no text shows. An edit refers to that identity, so making
both edits, one after the other, gives the right result. ``python -m bench.edit_pairs 20000`` merges that many pairs.
"""

import argparse
import ast
import gc
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from forkq.base.tree import Edit, File
from forkq.merge.files import carry_edit
from forkq.merge.release import Release

PATH = "demo/core.py"
UNRELATED = "unrelated = 0"
WORDS = ["scale", "bias", "mask", "cache", "rank", "block", "shard", "token", "slot", "layer", "head", "group"]


@dataclass
class Node:
    """*head* is the text before the keyword arguments, a test, or the name of a definition."""

    id: int
    kind: str  # module, class, def, if, with, call or line
    head: str
    keywords: dict[str, int] = field(default_factory=dict)
    blocks: list[list["Node"]] = field(default_factory=list)
    comment: str = ""
    exploded: bool = False
    moved: bool = False

    def walk(self) -> Iterator["Node"]:
        yield self
        yield from (inner for block in self.blocks for child in block for inner in child.walk())

    def get(self, id: int) -> "Node":
        return next(node for node in self.walk() if node.id == id)

    def place(self, id: int) -> tuple[list["Node"], int]:
        blocks = (block for node in self.walk() for block in node.blocks)
        return next((block, i) for block in blocks for i, child in enumerate(block) if child.id == id)

    def lines(self) -> list[str]:
        inner = [[line for child in block for line in child.lines()] or ["pass"] for block in self.blocks]
        body, *rest = [[line and f"    {line}" for line in block] for block in inner] or [[]]
        comment = self.comment and f"  # {self.comment}"
        arguments = [f"{name}={value}" for name, value in self.keywords.items()]
        match self.kind:
            case "module":
                return inner[0]
            case "class" | "def":
                return ["", f"{self.kind} {self.head}{'(self, x)' * (self.kind == 'def')}:", *body]
            case "if" | "with":
                return [f"{self.kind} {self.head}:", *body, *(line for block in rest for line in ("else:", *block))]
            case "call" if self.exploded:
                return [f"{self.head}({comment}", *(f"    {argument}," for argument in ("x", *arguments)), ")"]
            case "call":
                return [f"{self.head}({', '.join(['x', *arguments])}){comment}"]
        return [self.head + comment]

    def text(self) -> str:
        return "".join(f"{line}\n" for line in self.lines())


def clone(node: Node) -> Node:
    blocks = [list(map(clone, block)) for block in node.blocks]
    return Node(node.id, node.kind, node.head, dict(node.keywords), blocks, node.comment, node.exploded)


Change = Callable[[Node], object]


class Generator:
    def __init__(self, seed: int) -> None:
        self.random, self.count = random.Random(seed), 0
        self.module = self.node("module", "", blocks=[self.definitions(classes=True)])

    def node(self, kind: str, head: str, **fields: object) -> Node:
        self.count += 1
        return Node(self.count, kind, head, **fields)  # type: ignore[arg-type]

    def name(self) -> str:
        self.count += 1
        return f"{self.random.choice(WORDS)}_{self.count}"

    def twin(self, original: Node) -> Node:
        twin = clone(original)
        for node in twin.walk():
            node.id = self.node("", "").id
        twin.head = self.name() if twin.kind in ("def", "class") else twin.head
        return twin

    def definitions(self, *, classes: bool = False) -> list[Node]:
        found: list[Node] = []
        for _ in range(self.random.randint(2, 3)):
            if found and self.random.random() < 0.3:
                found.append(self.twin(self.random.choice(found)))
            elif classes and self.random.random() < 0.4:
                found.append(self.node("class", self.name(), blocks=[self.definitions()]))
            else:
                found.append(self.node("def", self.name(), blocks=[[*self.block(0), self.node("line", "return x")]]))
        return found

    def block(self, depth: int) -> list[Node]:
        found: list[Node] = []
        for _ in range(self.random.randint(2, 4 if depth else 7)):
            roll = self.random.random()
            if roll < 0.1 and found:
                found.append(self.twin(self.random.choice(found)))
            elif roll < 0.3 and depth < 2:
                blocks = [self.block(depth + 1) for _ in range(self.random.randint(1, 2))]
                found.append(self.node("if", f"self.{self.name()}", blocks=blocks))
            else:
                found.append(self.statement())
        return found

    def statement(self) -> Node:
        target = self.random.choice([f"self.{self.name()} = ", f"self.{self.name()} = ", "x = ", ""])
        keywords = {self.random.choice(WORDS): self.random.randint(0, 3) for _ in range(self.random.randint(0, 2))}
        return self.node("call", f"{target}ops.{self.name()}", keywords=keywords, exploded=self.random.random() < 0.2)

    def edit(self, scope: Node, kinds: list[str], avoid: set[int]) -> tuple[Change, set[int]] | None:
        """A change inside *scope*, and the statements that no other change may depend on."""
        kind, name, value = self.random.choice(kinds), self.name(), self.count + 100
        wanted = {"invert": "if", "else": "if", "narrow": "if", "rename": "def", "copy": "def", "reorder": "def"}
        choices = [n for n in scope.walk() if n.kind == wanted.get(kind, "call") and n.id not in avoid]
        choices = [n for n in choices if len(n.blocks) == {"invert": 2, "else": 1}.get(kind, len(n.blocks))]
        if not choices:
            return None
        target, new = self.random.choice(choices), self.statement()
        id, before = target.id, self.random.random() < 0.5

        def insert(tree: Node, node: Node) -> None:
            block, index = tree.place(id)
            block.insert(index + (not before), clone(node))

        def take(tree: Node) -> Node:
            block, index = tree.place(id)
            return block.pop(index)

        def wrap(tree: Node) -> None:
            block, index = tree.place(id)
            block[index] = Node(new.id, "with" if before else "if", f"self.{name}", blocks=[[block[index]]])

        def move(tree: Node) -> None:
            block, index = tree.place(id)
            block[index].moved = True
            block.insert(max(index - 2, 0) if before else min(index + 2, len(block) - 2), take(tree))

        def invert(tree: Node) -> None:
            tree.get(id).head, tree.get(id).blocks = f"not {target.head}", tree.get(id).blocks[::-1]

        twin, function = self.twin(target), self.node("def", name, blocks=[[new]])
        changes: dict[str, Change] = {
            "keyword": lambda tree: tree.get(id).keywords.update({name: value}),
            "value": lambda tree: tree.get(id).keywords.update({next(iter(target.keywords), name): value}),
            "comment": lambda tree: setattr(tree.get(id), "comment", f"type: ignore[{name}]"),
            "reformat": lambda tree: [vars(n).update(exploded=before) for n in tree.get(scope.id).walk()],
            "insert": lambda tree: insert(tree, new),
            "repeat": lambda tree: insert(tree, twin),
            "copy": lambda tree: insert(tree, twin),
            "define": lambda tree: tree.blocks[0].insert(value % len(self.module.blocks[0]), clone(function)),
            "delete": take,
            "wrap": wrap,
            "move": move,
            "reorder": move,
            "invert": invert,
            "else": lambda tree: tree.get(id).blocks.append([clone(new)]),
            "narrow": lambda tree: setattr(tree.get(id), "head", f"{target.head} and self.{name}"),
            "rename": lambda tree: setattr(tree.get(id), "head", name),
        }
        return changes[kind], {id} if kind in (
            "insert",
            "repeat",
            "delete",
            "value",
            "wrap",
            "narrow",
            "invert",
            "else",
        ) else set()


PATCH = ["keyword", "value", "comment", "insert", "insert", "delete", "wrap", "define", "narrow"]
UPSTREAM = [*PATCH, "reformat", "repeat", "copy", "move", "reorder", "invert", "else", "rename"]


def versions(seed: int) -> tuple[Node, Node, Node, Node] | None:
    """Base, the patched module, upstream's, and the right merge. Both sides edit the same function."""
    generator = Generator(seed)
    base = generator.module
    scope = generator.random.choice([node for node in base.walk() if node.kind == "def"])
    ours = generator.edit(scope, PATCH, set())
    theirs = ours and generator.edit(scope, UPSTREAM, ours[1])
    if not ours or not theirs:
        return None
    mine, upstream = clone(base), clone(base)
    ours[0](mine)
    theirs[0](upstream)
    if upstream.text() in (base.text(), mine.text()):  # twins were swapped, or each side deleted one: no text shows it
        return None
    right = clone(upstream)
    try:
        ours[0](right)
    except StopIteration:  # upstream deleted what the patch edits: the two are not independent
        return None
    return base, mine, upstream, right


def merged(base: str, mine: str, theirs: str) -> str | None:
    before, after = File(base.encode()), File(mine.encode())
    carried = carry_edit(Edit(PATH, before, after, PATH), Release({PATH: before}, {PATH: File(theirs.encode())}))
    file = carried.changes.get(PATH)
    return None if carried.status == "conflict" else file.data.decode() if file else theirs


def program(text: str) -> object:
    """What a module does and what its comments say. Definitions and keyword arguments may be in any order."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            node.keywords.sort(key=lambda keyword: str(keyword.arg))
        elif isinstance(node, ast.Module | ast.ClassDef):
            node.body.sort(key=lambda definition: getattr(definition, "name", ""))
    return ast.dump(tree), sorted(line.partition("#")[2] for line in text.splitlines() if "#" in line)


def commute(a: Node, b: Node) -> bool:
    """Every statement reads `x`. Those that only set an attribute of their own leave it alone."""
    only_attributes = (node.head.removeprefix("not ").startswith("self.") for node in (*a.walk(), *b.walk()))
    return UNRELATED in (a.head, b.head) or all(only_attributes)


def right_texts(base: Node, mine: Node, right: Node) -> Iterator[str]:
    """*right*, and the same with the patch's new statement at the other places that mean the same.

    No text shows which neighbour a new statement belongs to. It only has to stay on its side of each statement that it
    does not commute with: the side that it has in the patch, or for one of upstream's own, the side in *right*.
    """
    yield right.text()
    known = {node.id for node in base.walk()}
    for new in (node for node in mine.walk() if node.kind == "call" and node.id not in known):
        tree, above = clone(right), dict[int, bool]()
        for block, index in (right.place(new.id), mine.place(new.id)):
            above |= {node.id: i < index for i, node in enumerate(block)}
        block, index = tree.place(new.id)
        others = block[:index] + block[index + 1 :]
        for index in range(len(block)):
            if all(commute(new, node) or above[node.id] == (i < index) for i, node in enumerate(others)):
                block[:] = [*others[:index], new, *others[index:]]
                yield tree.text()


def is_right(result: str, base: Node, mine: Node, right: Node) -> bool:
    return any(result == text or program(result) == program(text) for text in right_texts(base, mine, right))


def judge(seed: int) -> str | None:
    """`carried`, `stopped` or `wrong`; `unstable` if a line that has to do with nothing turns a stop into a pass."""
    if not (trees := versions(seed)):
        return None
    base, mine, theirs, right = trees
    if (result := merged(base.text(), mine.text(), theirs.text())) is not None:
        return "carried" if is_right(result, base, mine, right) else "wrong"
    everywhere = set.intersection(*({n.id for n in tree.walk() if n.kind == "call" and not n.moved} for tree in trees))
    changed = {node.id for node in base.walk() if node.kind == "def" and mine.get(node.id) != node}
    near = [n.id for id in sorted(changed) for n in base.get(id).walk() if n.id in everywhere]
    for id in random.Random(seed).sample(near, min(len(near), 1)):
        for tree in trees:
            block, index = tree.place(id)
            block.insert(index + seed % 2, Node(0, "line", UNRELATED))
        if (result := merged(base.text(), mine.text(), theirs.text())) is not None:
            twins = (len({n.text() for n in b}) < len(b) for t in trees for node in t.walk() for b in node.blocks)
            return "wrong" if not is_right(result, base, mine, right) else "stopped" if any(twins) else "unstable"
    return "stopped"


def tally(pairs: int, first_seed: int = 0) -> dict[str, list[int]]:
    """The seeds of *pairs* pairs, by what became of them."""
    seeds: dict[str, list[int]] = {verdict: [] for verdict in ("carried", "stopped", "wrong", "unstable")}
    seed = first_seed
    while sum(map(len, seeds.values())) < pairs:
        if verdict := judge(seed):
            seeds[verdict].append(seed)
        seed += 1
    return seeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=int)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    gc.set_threshold(50_000)
    seeds = tally(options.pairs, options.seed)
    for verdict, count in Counter({verdict: len(found) for verdict, found in seeds.items()}).items():
        listed = f", seeds {seeds[verdict][:20]}" if count and verdict in ("wrong", "unstable") else ""
        print(f"{verdict}: {count} ({count / options.pairs:.1%}){listed}")
    sys.exit(bool(seeds["wrong"] or seeds["unstable"]))


if __name__ == "__main__":
    main()
