"""Which of an image's folders names its class, and what is said of the labels."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.storage import common_folder
from feedbench.actors.prepare.pieces import FOLDER, LABEL_BY_FOLDER
from feedbench.analysis.text import count, listed

_SPLIT = re.compile(r"(?:^|[_. -])(train|val|test|dev|eval)(?:ing|id|idation)?(?:\d*$|\d*[_. -])", re.IGNORECASE)
_HOLDER = re.compile(r"images?|imgs?|jpe?gs?|data|files|unknown|unlabell?ed|test|val", re.IGNORECASE)
_FEW, _FEW_SHARE = 3, 0.01
_OR_NONE = "or --label-field none"

Paths = dict[str, list[str]]  # by stored label, the folders that are yet to be looked at


@dataclass
class Classes:
    names: dict[str, str] = field(default_factory=dict)  # by stored label. Empty where the labels are fields
    strays: frozenset[str] = frozenset()
    notes: list[str] = field(default_factory=list)

    @property
    def are_folders(self) -> bool:
        return any(self.names.values())


def _split_of(name: str) -> str | None:
    return (match := _SPLIT.search(name)) and match[1].lower()


def merged_splits(paths: Iterable[str]) -> str | None:
    """A note, if files of training and of test data are among these."""
    paths = set(paths)
    root = common_folder(map(posixpath.dirname, paths))
    splits = {next(filter(None, map(_split_of, path.removeprefix(root).split("/"))), None) for path in paths} - {None}
    return _merged(map(str, splits)) if len(splits) > 1 else None


def _merged(splits: Iterable[str]) -> str:
    return (
        f"The splits {listed(sorted(splits))} are merged into one data set. To keep them apart, give --input "
        "only one's "
        "files or folder, unpacked if need be."
    )


def classes_of(counts: Mapping[str, int], label_field: str | None) -> Classes:
    """`counts` are of the images, by stored label."""
    folders = {label: label[1:] for label in counts if label.startswith(FOLDER)}
    if not folders:
        return Classes()
    if len(folders) < len(counts):
        without = sum(counts[label] for label in folders)
        raise UsageError(
            f"{count(sum(counts.values()) - without, 'image')} have a label, and {without:,} have none. Name its "
            f"field with --label-field and add --on-bad-sample skip to leave those out, {_OR_NONE}."
        )
    root = common_folder(folders.values())
    tree = _Tree({label: list(filter(None, each[len(root) :].split("/"))) for label, each in folders.items()}, counts)
    if (given := LABEL_BY_FOLDER.fullmatch(label_field or "")) and given[1]:
        tree.go_down_to(int(given[1]))
    else:
        tree.find_classes()
    names = {label: path[0].removesuffix(".zip!") if path else "" for label, path in tree.paths.items()}
    if strays := frozenset(folders.keys() - names):
        where = listed((folders[label] or "the archive's top" for label in sorted(strays)), 3)
        tree.notes.append(f"Left out {count(tree.images(strays), 'picture')} in no class's folder, in {where}.")
    return Classes(names, strays, tree.notes)


class _Tree:
    def __init__(self, paths: Paths, counts: Mapping[str, int]) -> None:
        self.paths, self._counts, self._level, self.notes = paths, counts, 1, list[str]()

    def images(self, labels: Iterable[str]) -> int:
        return sum(self._counts[label] for label in labels)

    def _are_few(self, images: int) -> bool:
        total = self.images(self.paths)
        return images <= max(_FEW, _FEW_SHARE * total) and 2 * images < total

    def _step_down(self) -> None:
        self.paths, self._level = {label: path[1:] for label, path in self.paths.items()}, self._level + 1

    def go_down_to(self, level: int) -> None:
        self.paths = {label: path[level - 1 :] for label, path in self.paths.items() if len(path) >= level}
        if not self.paths:
            raise UsageError(f"--label-field folder:{level}: no image lies so many folders below what all share.")

    def find_classes(self) -> None:
        has_met_splits = False
        while any(self.paths.values()):
            self._drop_strays()
            below: dict[str, set[str]] = defaultdict(set)
            for path in self.paths.values():
                below[path[0]].update(path[1:2])
            splits = [_split_of(name) for name in below]
            is_wrapper = len(below) == 1 or (has_met_splits and all(splits) and all(below.values()))
            if not is_wrapper:
                if has_met_splits or not all(splits) or not (any(below.values()) or len(set(splits)) == len(splits)):
                    self._check(below)
                    return
                has_met_splits = True
                below = self._without_unlabelled(below)
                self.notes += [_merged(below)] if len(below) > 1 else []
            self._step_down()

    def _without_unlabelled(self, splits: dict[str, set[str]]) -> dict[str, set[str]]:
        """A split such as val/images, whose one folder is no class of those that have several."""
        classes = {name for folders in splits.values() if len(folders) > 1 for name in folders}
        only = {name: next(iter(folders)) for name, folders in splits.items() if len(folders) == 1}
        unlabelled = {
            name for name, folder in only.items() if classes and folder not in classes and _HOLDER.fullmatch(folder)
        }
        self.paths = {label: path for label, path in self.paths.items() if path[0] not in unlabelled}
        return {name: folders for name, folders in splits.items() if name not in unlabelled}

    def _drop_strays(self) -> None:
        loose = [label for label, path in self.paths.items() if not path]
        if loose and not self._are_few(self.images(loose)):
            example = next(label for label, path in self.paths.items() if path)
            raise UsageError(
                f"{count(self.images(loose), 'image')} lie in no class's folder, in "
                f"{listed((each[1:] or '.' for each in loose), 3)}, "
                f"and others do, as in {example[1:]}. Give --label-field folder:{self._level} to leave the former "
                f"out, {_OR_NONE}."
            )
        self.paths = {label: path for label, path in self.paths.items() if path}

    def _check(self, below: dict[str, set[str]]) -> None:
        """These would be the classes. Their own folders may say otherwise."""
        sizes = Counter[str]()
        for label, path in self.paths.items():
            sizes[path[0]] += self._counts[label]
        inner = {name: each for name, each in below.items() if len(each) > 1 and not all(map(_split_of, each))}
        for name, folders in inner.items():
            if _split_of(name) or self._are_few(sizes.total() - sizes[name]):
                raise UsageError(
                    f"the classes may be the folders {listed(sorted(below))}, or those in {name}: "
                    f"{listed(sorted(folders))}. "
                    f"Give --label-field folder:{self._level} for the former, or folder:{self._level + 1} for "
                    "the latter."
                )
        if splits := {name for each in below.values() if len(each) > 1 for name in each if all(map(_split_of, each))}:
            self.notes.append(_merged(splits))
        if inner:
            self.notes.append(
                f"The classes are {listed(sorted(below), 3)}, and not the folders in them, such as "
                f"{listed(sorted(next(iter(inner.values()))), 3)}. For those, give --label-field "
                f"folder:{self._level + 1}."
            )


def in_words(counts: Mapping[int, int], classes: list[str] | None, fields: Iterable[str]) -> str:
    source = f"the field {listed(map(repr, sorted(fields)))}" if fields else "the folders"
    each = (f"{classes[number] if classes else number} ({counts[number]:,})" for number in sorted(counts))
    return f"{count(len(counts), 'class')}, from {source}: {listed(each, 12)}"
