"""Whether the result has the statements and comments that it should, where it should."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from forkq.base.comments import comments
from forkq.check.postcondition.facts import Condition, Fact, Version, Violation

Sides = Sequence[Sequence[Fact]]  # of base, mine, theirs and the result
Shift = tuple[Condition, Condition]


def changed_statements(versions: Sequence[Sequence[Version]]) -> list[Violation]:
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
    if any(v.fatal for v in found) and not any(v.fatal for v in _in_definition(pooled)):
        found = [Violation("the edit would land in another definition", v.line) for v in found]
    return [*found, *_comments(versions)] if versions[0][0].module else found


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

    def terms(literals: Condition) -> list[tuple[bool, set[str]]]:
        bare = ((holds, re.sub(r"\w+(\(\))?\.(?=[A-Za-z_])", "", test)) for test, holds in literals)
        return [(holds, set(re.findall(r"\w+|[<>=]+", test))) for holds, test in bare]

    gone, come = terms(old - new), terms(new - old)
    if any(test.startswith("nested ") for test, _ in old ^ new) or any((not h, t) in come for h, t in gone):
        return False
    return not come or all(any(h == holds and (t <= test or t >= test) for h, t in come) for holds, test in gone)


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
