"""Finds the one answer that a response commits to.

`extract` chooses the sentence, and a `SentenceReader` lists the candidates in it. The search knows what kind
of answer is wanted but never its value, so mentioning more values cannot raise the chance of a reward. A
hedge, such as "41 or 42", comes back as a list, which matches no single answer.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, zip_longest
from typing import NamedTuple

from posttrain.rewards.notation import ANSWER_IS, NON_LATIN, Mark, boxes, read_number, tidy, trim

# These patterns find the candidates within one sentence.
ALTERNATIVE = (
    r"(?:or(?! (?:more|less|fewer)\b)|maybe|perhaps|possibly|alternatively|otherwise|if not|oder|ou|o(?= \d))"
)
ALTERNATIVE_WORD = re.compile(rf"\b{ALTERNATIVE}\b", re.I)
_LEADING_ASIDE = re.compile(
    r"^(?:so,? )?(?:after|because|since|when|if|with|out of|of|in|on)\b.{1,200}?, ", re.I
)
_TRAILING_ASIDE = re.compile(r" (?:after|because|since|when|if|out of|every|per)\b| \([a-z]{3}", re.I)
_VERB = re.compile(r"\b(?:is|are|was|were|be|equals|get|gives)\b:? ", re.I)

# A term is a number with any maths attached to it, so the 3 of "5 + 3" or "2\sqrt{3}" never stands alone.
_PIECE = r"(?:[^\s,;:=—]|(?<=\d)[,:](?=\d))++"
_OPERATOR = r"(?:[-+*/^]|\\(?:times|cdot|div|pm))"
_MODIFIERS = "pi|percent|squared|cubed|hundred|thousand|million|billion|trillion"
_TERM = re.compile(
    rf"""
    (?: (?:{_OPERATOR}|negative|minus) [ ] )?
    (?<![^\s,;:=—]) (?![a-z]{{2,20}}\^[23]) (?=[^\s,;:=—]{{0,20}}(?:\d|\\(?!boxed))) {_PIECE}
    (?: [ ] (?:{_OPERATOR}|x|plus|minus|times|divided[ ]by) [ ] (?=[\d\\(.-]|[a-z]\b) {_PIECE}
      | [ ] (?=[\\}}+*/^%]|\d++/\d|(?:000|{_MODIFIERS})\b) {_PIECE}
      | [ ] -$
    )*+
    """,
    re.VERBOSE,
)
_DENIED = re.compile(
    r"(?:(?:\bnot|n't|\bnever)(?: be| equal(?: to)?)?|\bthan|[<>≠]=?|!=|\\[lgn]eq?) ?$", re.I
)
_LIST_GAP = re.compile(
    rf"(?: ?(?:[a-z]++|[{NON_LATIN}])(?=[,;]| and ))?[\s,;|&]*+(?:(?:and|to|和|と|и) )?", re.I
)
_BOLD = re.compile(r"\*\*([^*\n]{1,100}+)\*\*")
_VERDICT = re.compile(r"(yes|no|true|false)[,!](?!.*\b(?:yes|no|true|false)\b)", re.I)

# A formula is a run of anything but words. Letters next to an operator are variables, as in "ab + 1".
_SIGN = r"(?:[-+*/^=<>&]|\\(?:times|cdot|[lgn]eq?))"
_WORD = (
    rf"(?:[(\"]?(?!(?:sqrt|pi|sin|cos|tan|cot|sec|csc|log|ln|exp)\b)"
    rf"(?:[^\W\d_]|[{NON_LATIN}])(?:[^\W\d_]|['{NON_LATIN}]|(?<=[a-z]{{2}})-(?=[a-z]{{2}}))++"
    rf"[)\".,;:!?]*+(?!\S)(?! {_SIGN} )|[{NON_LATIN}]|[aAI](?= (?!or |and )[a-z]{{2}})|I'|[:—](?= ))"
)
_SYMBOLS = rf"(?!{_WORD})\S++"
_FORMULA = re.compile(rf"(?<!\S){_SYMBOLS}(?:(?<=[-+*/^=<>&]) \S++|(?<![a-z]:) (?:(?:or|and) )?{_SYMBOLS})*+")
_QUALIFIER = re.compile(r" (?:for|where|which|with|at|as)\b")

# These patterns find the sentence that holds the answer, within a whole response.
_THINKING_STARTS = re.compile(r"<(?:seed:)?think(?:ing)?>|\[THINK\]")
_THINKING_ENDS = re.compile(r"</(?:seed:)?think(?:ing)?>|\[/THINK\]")
_END_TOKEN = re.compile(r"<\|\w{1,20}\|>|</s>")
_ANSWER_FIELD = re.compile(r'"(?:final_)?answer": *+(?:"([^"\n]{1,200}+)"|(-?\d[\d.e+-]*+))', re.I)
_ASKING = re.compile(r"\?|(?<=\n)(?:Find|Calculate|Compute|Solve|Evaluate|Simplify) ")
_NEXT_QUESTION = re.compile(
    r"(?<=[\s.])[#* ]{0,8}(?:Question|QUESTION|Problem|Exercise|Q|User|Human) ?\d{0,3}\*{0,2}:"
)
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n]{0,200}+>>")
_STEP_LABEL = re.compile(r"^[ #*]{0,8}(?:step \d{1,3}\b[:.]?|[-*•] )", re.I | re.M)
_ITEM_NUMBER = re.compile(r"^[ #*]{0,8}(\d{1,2})[.)] (?=\S)", re.M)
_SENTENCE_END = re.compile(
    r" (?<=[.!?] )(?![a-z])(?<!\b(?:Jan|Feb|Mar|Apr|Aug|Sep|Oct|Nov|Dec|Mrs)\. )(?<!\b(?:St|Mr|Dr|Mt)\. )"
    r"| (?<=[.!?]\*\* )|\n"
)
# Markdown uses #### too. A heading starts with a word or an item number, and has more text under it.
_HASHES = re.compile(r"(?<!#)####(?!#)(?! ?\**+(?:[A-Za-z]{2}|\d{1,2}[.)] )[^\n]{0,200}+\n\s*+\S)")
_ANNOUNCEMENT = re.compile(
    r"(?i:\banswer(?: to (?:the|this) \w++)?\*{0,2}(?: (?:is|would be|will be)\b| ?[:=]))"
    rf"|(?i:<answer>|final answer\W{{0,3}}\n|{ANSWER_IS})"
    r"|^ ?A:(?![^\n]{0,200}+\n ?B:)",
    re.M,
)
_LEAD = re.compile(r"^[\s:]*+(?:\*\*:?\s++)?")
_RETRACTION = re.compile(r"\b(?:wait|actually|mistake|wrong|incorrect|correction|final answer)\b", re.I)
_AFTERTHOUGHT = re.compile(
    rf"\W{{0,8}}(?:[a-z]++\W{{1,4}})?(?:{ALTERNATIVE}|it (?:could|might|may)(?: also)? be)\b"
    r"(?P<offer>[^\n]++)",
    re.I,
)
_FILLER = re.compile(rf"\b(?:{ALTERNATIVE}|it|is|it's|be|could|might|even|the|answer)\b", re.I)
_DIGITS = re.compile(r"\d++")
_VARYING = re.compile(r"-?\d[\d.,/]*+|\b[A-Z]\b")


class SentenceReader(NamedTuple):
    """How to find one kind of answer in sentences."""

    read: Callable[[str, bool], list[str]]
    """Lists the candidates in a sentence, given whether words like "the answer is" announced it."""
    is_bare: Callable[[str], bool] = lambda sentence: len(sentence.split()) == 1
    """Whether a sentence that has an answer is nothing more."""
    concludes: Callable[[str], bool] = lambda sentence: False
    """Whether a sentence that has an answer outweighs those around it."""


def after_thinking(response: str, thinking: bool = False) -> str:
    """What the response says once it has stopped thinking; empty if it never does.

    With `thinking`, the prompt has already opened the block.
    """
    *thoughts, reply = _THINKING_ENDS.split(response)
    return "" if (thinking and not thoughts) or _THINKING_STARTS.search(reply) else reply.strip()


def standing_boxes(solution: str) -> list[str]:
    """Each different answer that a solution boxes and does not take back, as it is written there."""
    written = list(boxes(solution))
    marks = [box for box in written if trim(tidy(box.text))] or written
    answers = {trim(tidy(text)): text for text in _standing(solution, marks)}
    return [answers[each] for each in _distinct(list(answers))]


def extract(reply: str, reader: SentenceReader, marked_only: bool = False) -> str | None:
    """The reply's answer in tidy notation, or None if it gives none."""
    reply, *later = _NEXT_QUESTION.split(_END_TOKEN.sub("\n", reply), maxsplit=2)
    found = _marked(reply, reader) or ([] if marked_only else _unmarked(reply, reader))
    # If nothing was answered yet, that "next" question restated the one asked.
    if not found and later and not marked_only:
        found = _settle(later[0], _boxed(later[0]))
    return _join(found) if found else None


def _marked(reply: str, reader: SentenceReader) -> list[str]:
    """The answer in a box or JSON field, else after ####, else after words like "the answer is"."""
    reply = _before_invented_question(reply)
    if found := _settle(reply, _boxed(reply)):
        return found
    text = tidy(_CALCULATOR_NOTE.sub("", reply))
    return _settle(text, list(_announced(text, _HASHES, reader))) or _settle(
        text, list(_announced(text, _ANNOUNCEMENT, reader))
    )


def _before_invented_question(reply: str) -> str:
    """Base models run on into a question of their own, often with no label on it."""
    ends = [
        len(reply) - len(rest)
        for pattern in (_HASHES, _ANNOUNCEMENT)
        if (marker := pattern.search(reply))
        for sentence, rest in [_statement(reply[marker.end() :])]
        if len(sentence.split()) <= 3
    ]
    ends += [box.end for box in _boxed(reply)[:1]]
    line_end = reply.find("\n", min(ends)) if ends else -1
    asking = _ASKING.search(reply, line_end) if line_end >= 0 else None
    if not asking or _RETRACTION.search(reply, line_end, asking.start()):
        return reply
    return reply[: reply.rfind("\n", 0, asking.start())]


def _boxed(reply: str) -> list[Mark]:
    marks = list(boxes(reply)) or [
        Mark(field[1] or field[2], *field.span()) for field in _ANSWER_FIELD.finditer(reply)
    ]
    return [mark._replace(text=text) for mark in marks if (text := trim(tidy(mark.text)))]


def _announced(text: str, pattern: re.Pattern[str], reader: SentenceReader) -> Iterator[Mark]:
    for marker, following in zip_longest(markers := list(pattern.finditer(text)), markers[1:]):
        section = text[marker.end() : following.start() if following else None]
        sentence, rest = _statement(section)
        if (found := reader.read(sentence, True)) and not _only_leads_in(marker[0], sentence, rest):
            yield Mark(_join(found), marker.start(), marker.end() + len(section) - len(rest))


def _statement(section: str) -> tuple[str, str]:
    """The first sentence after a marker, and the text after that."""
    section = _LEAD.sub("", section)
    sentence = _SENTENCE_END.split(section, maxsplit=1)[0].partition("</answer>")[0]
    return sentence, section[len(sentence) :]


def _only_leads_in(marker: str, sentence: str, rest: str) -> bool:
    """Whether the marker heads a worked solution or another marker, rather than the result itself."""
    if not rest and sentence.lower().endswith(("the ", "final ", "correct ")):
        return True
    is_label = marker.strip(" *").lower() in ("a:", "answer:")
    return is_label and len(sentence.split()) > 3 and bool(_DIGITS.search(rest))


def _settle(text: str, marks: list[Mark]) -> list[str]:
    """Lists every marked answer that was not taken back, and any alternative added after the last."""
    return _standing(text, marks) + _afterthought(text[marks[-1].end :]) if marks else []


def _standing(text: str, marks: list[Mark]) -> list[str]:
    """Lists the marked answers since the last retraction, such as "wait" or "actually"."""
    standing = [mark.text for mark in marks[:1]]
    for earlier, mark in pairwise(marks):
        if _RETRACTION.search(text, earlier.end, mark.start + len("answer")):
            standing.clear()
        standing.append(mark.text)
    return standing


def _afterthought(rest: str) -> list[str]:
    """Finds an alternative, such as the 41 of "Or maybe 41", at the start of the text after an answer."""
    if match := _AFTERTHOUGHT.match(rest):
        offer = trim(tidy(_FILLER.sub("", _SENTENCE_END.split(match["offer"])[0]))).rstrip("?")
        if read_number(offer) or len(offer.strip("()")) == 1:
            return [offer]
    return []


def _unmarked(reply: str, reader: SentenceReader) -> list[str]:
    """A bare answer that opens the reply, else its only bold number, else its last statement."""
    text = _STEP_LABEL.sub("", tidy(_CALCULATOR_NOTE.sub("", reply)))
    if "1" in _ITEM_NUMBER.findall(text):
        text = _ITEM_NUMBER.sub("", text)
    lines = [line for line in text.splitlines() if line.strip()]
    if len(lines) > 1 and lines[-1].rstrip().endswith("?"):
        lines.pop()  # the facts of an invented question are no answer either
    sentences = [sentence.strip() for sentence in _SENTENCE_END.split("\n".join(lines))]
    stated = [(sentence, found) for sentence in sentences if (found := reader.read(sentence, False))]
    stated = [(s, found) for s, found in stated if not s.endswith("?") or _AFTERTHOUGHT.match(s)]
    if not stated:
        return []
    chosen = _choose([sentence for sentence, _ in stated], _is_bare(sentences[0], reader), reader)
    sentence, found = stated[chosen]
    rivals = [
        candidate
        for index, (other, offered) in enumerate(stated)
        if (index == chosen + 1 and _AFTERTHOUGHT.match(other))
        or (index == chosen - 1 and _AFTERTHOUGHT.match(sentence))
        or (abs(index - chosen) == 1 and _are_parallel(sentence, other, reader))
        for candidate in offered
    ]
    return rivals + found


def _choose(sentences: list[str], opens_bare: bool, reader: SentenceReader) -> int:
    """Picks the index of the sentence that holds the answer, among those that have a candidate."""
    if conclusions := [index for index, sentence in enumerate(sentences) if reader.concludes(sentence)]:
        return conclusions[-1]
    if opens_bare and not any(_RETRACTION.search(sentence) for sentence in sentences):
        return 0
    bold = [index for index, sentence in enumerate(sentences) if _bold_numbers(sentence)]
    if len(bold) == 1 and not any("=" in sentence for sentence in sentences[bold[0] + 1 :]):
        return bold[0]
    return len(sentences) - 1


def _is_bare(sentence: str, reader: SentenceReader) -> bool:
    """Whether the sentence is an answer and nothing more."""
    if sentence.endswith((":", "?", "!")):
        return False
    return reader.is_bare(sentence) and bool(reader.read(sentence, False))


def _are_parallel(first: str, second: str, reader: SentenceReader) -> bool:
    """Whether two sentences are entries of one list: "It is 41. It is 42." Steps of working are not."""
    if _is_bare(first, reader) and _is_bare(second, reader):
        return True
    if "=" in first:  # the same sum twice
        posed = first.rpartition("=")[0]
        return posed == second.rpartition("=")[0] and bool(_DIGITS.search(posed))
    return _VARYING.sub("", trim(first)) == _VARYING.sub("", trim(second))


def _join(candidates: list[str]) -> str:
    return ", ".join(_distinct(candidates))


def _distinct(candidates: list[str]) -> list[str]:
    """One answer if all are spellings of the same number, else each once."""
    distinct = list(dict.fromkeys(candidates))
    if len(distinct) > 1:
        last, *others = (read_number(candidate) for candidate in reversed(distinct))
        if last and all(other and other.equals(last) for other in others):
            return distinct[-1:]
    return distinct


def _bold_numbers(sentence: str) -> list[str]:
    return [trim(text) for text in _BOLD.findall(sentence) if read_number(trim(text))]


def numbers(sentence: str, announced: bool) -> list[str]:
    """The bold number, else the result after the last "=", else the last number in the main clause.

    Where the sentence was `announced` by words like "the answer is", the first number counts instead.
    """
    bold, sentence = _bold_numbers(sentence), trim(sentence)
    if _is_hedge(terms := _terms(sentence)):
        return [_clean(term[0]) for term in terms]
    if bold and "=" not in sentence:
        return bold
    _, equals, clause = sentence.rpartition("=")
    terms = _terms(clause if equals else _main_clause(clause, _terms))
    return [_clean(term) for term in _offered(terms, announced or bool(equals), equals)]


def formulas(sentence: str, announced: bool) -> list[str]:
    """The last formula in the main clause or, where the sentence was announced, the first."""
    sentence = trim(sentence)
    if not _is_hedge(terms := _formulas(sentence)):
        statement = _QUALIFIER.split(clause := _main_clause(sentence, _formulas))[0]
        is_complete = _formulas(statement) and _VERB.search(statement + " ")
        terms = _formulas(statement if is_complete else clause)
    found = [term[0] for term in terms] if _is_hedge(terms) else _offered(terms, announced)
    return [trim(formula) for formula in found] or (phrases(sentence, True) if announced else [])


def shaped_like(pattern: re.Pattern[str]) -> SentenceReader:
    """A reader of dates, or of whatever else `pattern` finds."""

    def find(text: str) -> list[re.Match[str]]:
        return list(pattern.finditer(text))

    def read(sentence: str, announced: bool) -> list[str]:
        sentence = trim(sentence)
        if _is_hedge(terms := find(sentence)):
            return [term[0] for term in terms]
        # The comma of "On March 1, 2024" ends no aside, so a sentence is cut only if it has several terms.
        terms = find(_main_clause(sentence, find)) if len(terms) > 1 else terms
        return _offered(terms, announced) or (phrases(sentence, True) if announced else [])

    return SentenceReader(read, lambda sentence: bool(pattern.fullmatch(trim(sentence))))


def phrases(sentence: str, announced: bool) -> list[str]:
    """The words or formula that complete the sentence: "Paris", in "The capital is Paris"."""
    sentence = trim(sentence)
    if ALTERNATIVE_WORD.search(sentence):
        return [sentence if announced else trim(_VERB.split(sentence, maxsplit=1)[-1])]
    if verdict := _VERDICT.match(sentence):
        return [verdict[1]]
    clause = without_reasons(sentence)
    phrase = trim(clause if announced else _VERB.split(_LEADING_ASIDE.sub("", clause), maxsplit=1)[-1])
    return [phrase] if any(character.isalnum() for character in phrase) else []


def without_reasons(sentence: str) -> str:
    return _TRAILING_ASIDE.split(sentence, maxsplit=1)[0]


def text_before(found: re.Match[str]) -> str:
    return found.string[max(found.start() - 20, 0) : found.start()]


def _terms(text: str) -> list[re.Match[str]]:
    return list(_TERM.finditer(text))


def _formulas(text: str) -> list[re.Match[str]]:
    """A lone letter is left out: it is what the sentence speaks of, as in "that solves it for x"."""
    return [term for term in _FORMULA.finditer(text) if re.search(r"\d|\\[a-z]|\w.*\w", term[0])]


def _is_hedge(terms: list[re.Match[str]]) -> bool:
    return any(
        ALTERNATIVE_WORD.search(left.string, left.end(), right.start()) for left, right in pairwise(terms)
    )


def _offered(terms: list[re.Match[str]], first: bool, before: str = "") -> list[str]:
    """The first or last term that is not denied. Terms with only punctuation between are a list."""
    terms = [term for term in terms if not _DENIED.search(before + text_before(term))]
    lists: list[list[str]] = []
    for index, term in enumerate(terms):
        if index == 0 or not _LIST_GAP.fullmatch(term.string, terms[index - 1].end(), term.start()):
            lists.append([])
        lists[-1].append(term[0])
    return lists[0 if first else -1] if lists else []


def _main_clause(sentence: str, find: Callable[[str], list[re.Match[str]]]) -> str:
    """The sentence without its conditions and reasons, as long as that leaves something to find."""
    for cut in (partial(_LEADING_ASIDE.sub, ""), without_reasons):
        if (clause := cut(sentence)) != sentence and find(clause):
            sentence = clause
    return sentence


def _clean(term: str) -> str:
    """A term without the sentence's own punctuation."""
    term = trim(term.rstrip("!"))
    if term.count("(") != term.count(")"):
        term = term.removeprefix("(").removesuffix(")")
    return term


NUMBERS = SentenceReader(
    numbers, lambda sentence: len(sentence.split()) <= 3 and bool(read_number(trim(sentence)))
)
FORMULAS = SentenceReader(formulas)
PHRASES = SentenceReader(phrases)
