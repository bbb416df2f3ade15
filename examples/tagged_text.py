"""Reading tagged sentences for the two taggers. It imports no framework.

A file is UTF-8 text with a word, a tab and its tag on each line, and a blank line after each sentence.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

Sentence = list[tuple[str, str]]
# The numbers of each word and its tag.
Encoded = list[tuple[int, int]]

UNKNOWN_WORD = 0
UNSEEN_TAG = -1


class FileError(Exception):
    """A file that cannot be used, and why."""


class Vocabulary:
    """Numbers for words and tags. A word seen once counts as unknown, which teaches the model what to do with one."""

    def __init__(self, sentences: Sequence[Sentence]) -> None:
        counts = Counter(word.lower() for sentence in sentences for word, _ in sentence)
        self.words = {word: number for number, word in enumerate((w for w, n in counts.items() if n > 1), 1)}
        self.tags = {tag: number for number, tag in enumerate(sorted({tag for s in sentences for _, tag in s}))}

    def numbers(self, sentence: Sentence) -> Encoded:
        return [(self.words.get(word.lower(), UNKNOWN_WORD), self.tags.get(tag, UNSEEN_TAG)) for word, tag in sentence]


def unquoted(field: str) -> str:
    """A field without the quotes that a spreadsheet adds. A lone quotation mark is a word."""
    return field[1:-1].replace('""', '"') if len(field) > 2 and field[0] == field[-1] == '"' else field


def read_sentences(path: Path) -> list[Sentence]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise FileError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    sentences: list[Sentence] = [[]]
    lines = [line.strip() for line in text.split("\n")]
    # In a file with tabs, a space belongs to a word.
    separator = "\t" if any("\t" in line for line in lines) else None
    for number, line in enumerate(lines, 1):
        fields = [unquoted(field.strip()) for field in line.split(separator)]
        if not line:
            sentences.append([])
        elif len(fields) == 2 and "\0" not in line:
            sentences[-1].append((fields[0], fields[1]))
        else:
            raise FileError(f"{path}, line {number}: expected a word, a tab and a tag, got {line[:60]!r}")
    if not any(sentences):
        raise FileError(f"{path} holds no sentences")
    words, tags = ({pair[column] for sentence in sentences for pair in sentence} for column in (0, 1))
    if len(tags) > 2 * len(words):
        raise FileError(f"{path} has {len(words)} different words and {len(tags)} tags; put the word first")
    return [sentence for sentence in sentences if sentence]
