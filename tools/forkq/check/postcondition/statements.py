"""Whether the result has the statements and comments that it should, where it should."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from forkq.base.comments import comments
from forkq.base.text import encode
from forkq.base.tree import File, Tree
from forkq.check.postcondition.facts import Condition, Fact, Version, Violation

Sides = Sequence[Sequence[Fact]]  # of base, mine, theirs and the result
Shift = tuple[Condition, Condition]


def changed_statements(versions: Sequence[Sequence[Version]], old: Tree, new: Tree) -> list[Violation]:
    """*versions* are the files of base, mine, theirs and the result."""
    sides: list[dict[str, list[Fact]]] = [defaultdict(list) for _ in versions]
    for side, group in zip(sides, versions, strict=True):
        for fact in (fact for version in group for fact in version.facts()):
            side[fact.definition].append(fact)

    def differs(name: str, before: int) -> bool:
        return [fact.source for fact in sides[before][name]] != [fact.source for fact in sides[before + 1][name]]

    names = [name for name in sorted(set().union(*sides)) if differs(name, 0) or differs(name, 2)]
    changed = [[[inner for fact in side[name] for inner in fact.expanded()] for side in sides] for name in names]
    found = [violation for definition in changed for violation in _in_definition(definition)]
    pooled = [[fact for definition in changed for fact in definition[side]] for side in range(4)]
    python = versions[0][0].module is not None
    if any(v.fatal for v in found) and not any(v.fatal for v in _in_definition(pooled)):
        found = [Violation("the edit would land in another definition", v.line, fatal=not python) for v in found]
    found += (violation for definition in changed for violation in _moved_away(definition, versions, old, new))
    return [*found, *_comments(versions)] if python else found


def _moved_away(sides: Sides, versions: Sequence[Sequence[Version]], old: Tree, new: Tree) -> Iterator[Violation]:
    """What both sides took out of a definition, but upstream put into another one, in any file."""
    base, mine, theirs, _ = (Counter(fact.text for fact in side) for side in sides)
    fresh, gone = mine - base, (base - mine) & (base - theirs)
    added = [fact for fact in sides[1] if fact.text in fresh]
    own, suffix = {version.path for side in versions for version in side}, PurePath(versions[0][0].path).suffix
    for fact in (fact for fact in sides[0] if fact.text in gone):
        edited = any(2 * (fact.parts & other.parts).total() > fact.parts.total() for other in added)
        if edited or fact.is_import or len(line := fact.line) <= 8:
            continue
        here = [sum(version.text.count(line) for version in versions[side]) for side in (1, 2, 3)]
        counts = (
            (path, new[path].data.count(encode(line))) for path in new if path.endswith(suffix) and path not in own
        )
        if here[2] >= here[1] > here[0] or any(
            n and n > old.get(p, File(b"")).data.count(encode(line)) for p, n in counts
        ):
            yield Violation(f"upstream seems to have only moved `{line}`, which the patch removes", line, fatal=True)


def _in_definition(sides: Sides) -> Iterator[Violation]:
    yield from _imports([[fact for fact in side if fact.is_import] for side in sides])
    sides = [[fact for fact in side if not fact.is_import] for side in sides]
    base, mine, theirs, result = (Counter(fact.text for fact in side) for side in sides)
    example = {fact.text: fact for side in reversed(sides) for fact in side}
    wanted, unwanted, added, removed = mine - base, base - mine, result - theirs, theirs - result
    missing, remaining, strays, lost = wanted - added, unwanted - removed, added - wanted, removed - unwanted
    aliases: dict[str, str] = {}  # of a statement that both sides edited: upstream's to base's, the result's to mine
    for text in sorted(missing - (theirs - base)):
        old = _nearest(example[text], [example[other] for other in remaining])
        merged = _nearest(example[text], [example[other] for other in strays])
        tries = [(merged, _nearest(merged, [example[other] for other in lost]))] if merged else []
        tries += ((example[other], example[other]) for other in theirs - base)  # upstream took it and went further
        match = next(((r, t) for r, t in tries if old and t and _adds_up(old, example[text], t, r)), None)
        if old and match and match[1]:
            aliases |= {match[1].text: old.text, match[0].text: text} if match[0] is not match[1] else {}
            strays, lost = strays - Counter([match[0].text]), lost - Counter([match[1].text])
        else:
            yield Violation(f"the result lacks the patch's `{example[text].line}`", example[text].line, fatal=True)
    for texts, message in (
        (remaining - (base - theirs), "upstream only moved `{}`, which the patch removes"),
        (strays, "the result has `{}`, which neither side put there"),
        (lost, "the result lacks upstream's `{}`"),
    ):
        yield from (Violation(message.format(example[text].line), example[text].line, fatal=True) for text in texts)
    conditions: list[dict[str, list[Condition]]] = [defaultdict(list) for _ in sides]
    for table, side in zip(conditions, sides, strict=True):
        for fact in side:
            table[aliases.get(fact.text, fact.text)].append(fact.condition)
    for text in added & wanted & (theirs - base):
        twice = Counter(conditions[3][text]) - Counter(conditions[1][text]) - Counter(conditions[2][text])
        gained = Counter(conditions[2][text]) - Counter(conditions[0][text])
        if example[text].is_distinct and gained.keys() & conditions[1][text] and not twice:
            yield Violation(f"both sides added `{example[text].line}`", example[text].line, fatal=True)
    yield from (Violation(f"`{example[t].line}` {message}", example[t].line) for t, message in _conditions(*conditions))
    yield from _order(sides[1], sides[3], added & wanted)
    yield from _new_exits(sides, added & wanted)
    keys = [Counter(fact.key for fact in side if fact.key) for side in sides]
    for fact in (example[text] for text in added & wanted):
        if fact.key and not keys[0][fact.key] and keys[3][fact.key] > max(keys[1][fact.key], keys[2][fact.key]):
            yield Violation(f"both sides added `{fact.key}`", fact.line, fatal=True)
    kept, fresh = ({part for text in side for part in example[text].parts} for side in (mine, theirs - base))
    for fact in (example[text] for text in remaining if text not in aliases.values()):  # upstream removed it too
        for name in sorted(part for part in fact.parts.keys() & fresh - kept if part.startswith("'"))[:1]:
            yield Violation(f"the patch removes the use of {name}, which upstream has put elsewhere", fact.line)


def _new_exits(sides: Sides, added: Counter[str]) -> Iterator[Violation]:
    """A branch that used to go on to the patch's lines must not leave before them now."""

    def is_exit(fact: Fact) -> bool:
        return isinstance(fact.node, ast.Return | ast.Continue | ast.Break)

    def tests(condition: Condition) -> set[tuple[str, bool]]:
        return {literal for literal in condition if not literal[0].startswith(("nested ", "a loop", "either"))}

    if not added or not (new := [fact for fact in sides[3] if is_exit(fact) and fact.text not in added]):
        return
    known = {test for fact in sides[1] for test, _ in fact.condition}
    old_exits = [tests(fact.condition) for fact in sides[1] if is_exit(fact)]
    for leaving in new:
        guard = tests(leaving.condition)
        if not guard or any(test not in known for test, _ in guard) or any(old and old <= guard for old in old_exits):
            continue
        for fact in (fact for fact in sides[3][sides[3].index(leaving) :] if fact.text in added):
            in_reach = isinstance(leaving.node, ast.Return) or ("a loop", True) in fact.condition
            if in_reach and not any((test, not holds) in fact.condition for test, holds in guard):
                yield Violation(f"upstream's `{leaving.line}` would skip `{fact.line}`", fact.line)


def _nearest(fact: Fact, others: Sequence[Fact]) -> Fact | None:
    return min(others, key=lambda o: (fact.parts - o.parts).total() + (o.parts - fact.parts).total(), default=None)


def _adds_up(base: Fact, mine: Fact, theirs: Fact, result: Fact) -> bool:
    """Whether each name, constant and operator was added or removed as often as the patch does, or upstream did."""
    for part in base.parts | mine.parts | theirs.parts | result.parts:
        wanted, done = mine.parts[part] - base.parts[part], result.parts[part] - theirs.parts[part]
        upstream = theirs.parts[part] - base.parts[part]
        if not min(0, wanted) <= done <= max(0, wanted) or not min(0, upstream) <= wanted - done <= max(0, upstream):
            return False
    return True


def _imports(sides: Sides) -> Iterator[Violation]:
    """Imports are a set. Code that moves takes its own along, so the result may have more of the patched file's."""
    base, mine, theirs, result = ({fact.text: fact for fact in side} for side in sides)
    for text in (result.keys() - theirs - mine.keys()) | (theirs.keys() - result - (base.keys() - mine)):
        line = (result | theirs)[text].line
        yield Violation(f"the merge changed `{line}`, which the patch leaves alone", line, fatal=True)
    for text in (mine.keys() - base - result.keys()) | ((base.keys() - mine) & result.keys()):
        line = (mine | base)[text].line
        yield Violation(f"the patch's change of `{line}` is not in the result", line, fatal=True)


def _conditions(*sides: dict[str, list[Condition]]) -> Iterator[tuple[str, str]]:
    """A statement's conditions may change only together with those of a statement that both sides have."""
    base, mine, theirs, result = sides

    def shifts(before: dict[str, list[Condition]], after: dict[str, list[Condition]], texts: list[str]) -> set[Shift]:
        same = (text for text in texts if len(before[text]) == len(after[text]))
        return {pair for text in same for pair in zip(before[text], after[text], strict=True)}

    old = [text for text in list(base) if base[text]]
    by_upstream = shifts(mine, result, old) | shifts(base, theirs, [t for t in old if len(mine[t]) < len(base[t])])
    originally = {shift for shift in shifts(base, theirs, old) if _is_mild(*shift)}
    by_upstream = {shift for shift in by_upstream if _is_mild(*shift)}
    by_patch = shifts(theirs, result, old) | shifts(base, mine, [t for t in old if len(theirs[t]) < len(base[t])])
    for text in sorted({*mine, *base, *theirs}):
        before, after, upstream, now = (Counter(side[text]) for side in sides)
        for wanted, done, candidates, allowed in (
            (after - before, now - upstream, now - upstream or upstream, by_upstream),
            (before - after, upstream - now, upstream - now, originally | by_upstream),
        ):
            for condition in wanted - done:
                if candidates and not any(_follows(condition, other, allowed) for other in candidates):
                    yield text, "would be under another condition than in the patch"
        for condition in now - upstream if before == after else ():
            if not any(_follows(other, condition, by_patch) for other in upstream - now):
                yield text, "would be under another condition than upstream has it"


def _follows(old: Condition, new: Condition, shifts: set[Shift]) -> bool:
    return old == new or any(a <= old and new == (old - a) | b for a, b in shifts)


def _is_mild(old: Condition, new: Condition) -> bool:
    """Whether upstream only added or dropped operands and branches, or reaches the same things by another path."""

    def terms(literals: Condition) -> list[tuple[bool, list[str]]]:
        bare = ((holds, re.sub(r"\w+(\(\))?\.(?=[A-Za-z_])", "", test)) for test, holds in literals if test != "either")
        return [(holds, re.findall(r"\w+|[<>=]+", test)) for holds, test in bare]

    def within(short: list[str], long: list[str]) -> bool:
        rest = iter(long)
        return all(word in rest for word in short)

    gone, come = terms(old - new), terms(new - old)
    if any(test.startswith("nested ") for test, _ in old ^ new) or any((not h, t) in come for h, t in gone):
        return False
    if not gone and not come:
        return old == new  # else `and` became `or`
    return not come or all(
        any(h == holds and (within(t, test) or within(test, t)) for h, t in come) for holds, test in gone
    )


def _order(mine: Sequence[Fact], result: Sequence[Fact], added: Counter[str]) -> Iterator[Violation]:
    """In a function, the patch's statements stay on their side of those that set what they use."""
    counts = Counter(fact.text for fact in (*mine, *result))
    places = {fact.text: index for index, fact in enumerate(result) if counts[fact.text] == 2 and fact.in_function}
    shared = [fact for fact in mine if fact.text in places]
    for index, fact in enumerate(shared):
        for position, other in enumerate(shared) if fact.text in added else ():
            swapped = (position < index) != (places[other.text] < places[fact.text])
            if swapped and (other.stores & fact.names or fact.stores & other.names):
                yield Violation(f"`{fact.line}` and `{other.line}` would run in the other order", fact.line)


def _comments(versions: Sequence[Sequence[Version]]) -> Iterator[Violation]:
    base, mine, theirs, result = (
        Counter(c for version in side for _, c in comments(version.text)) for side in versions
    )
    for comment in mine - base:
        if result[comment] < mine[comment] - base[comment] + min(base[comment], theirs[comment]):
            yield Violation(f"the patch's comment `{comment}` has no place in the result", comment)
    for comment in base - mine:
        if result[comment] > max(mine[comment], theirs[comment] - base[comment] + mine[comment]):
            yield Violation(f"the comment `{comment}`, which the patch removes, is still there", comment)
