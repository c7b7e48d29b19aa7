"""Accounts for every file and array under a root: an image, a mask, metadata, or ignored."""

from collections import defaultdict

from datamodules.discovery.files import is_image, unread_pictures
from datamodules.discovery.names import MASK_WORDS, stem, words
from datamodules.readers.base import Reader
from datamodules.readers.stored import StoredData

_ANNOTATION_SUFFIXES = (".json", ".jsonl", ".xml", ".txt", ".csv", ".geojson")
_ANNOTATION_WORDS = MASK_WORDS | {"result", "polygons", "export"}


def account_for_the_rest(reader: Reader) -> None:
    """Gives a reason to each file that the reader did not mention, and warns of what is unused."""
    source = reader.source
    findings = source.found
    known = {reader.file_of(index) for index in range(len(reader.names))}
    known |= {*reader.annotations(), *findings.metadata, *findings.left_out}
    image_names = {stem(name).rpartition("/")[2] for name in source.images}
    wants_no_masks = source.options.masks == []
    for name in source.files:
        if name in known:
            continue
        is_annotation = name.lower().endswith(_ANNOTATION_SUFFIXES) and (
            stem(name).rpartition("/")[2] in image_names or _ANNOTATION_WORDS & set(words(name))
        )
        if reason := unread_pictures(name):
            source.leave_out([name], reason)
        elif is_image(name):
            source.leave_out([name], "not among the images or masks")
        elif is_annotation and not (reader.has_masks or wants_no_masks):
            source.leave_out(
                [name], "annotations in a form that is not read, so there are no masks"
            )
        elif is_annotation:
            source.leave_out([name], "annotations that are not needed", is_expected=True)
        else:
            source.leave_out([name], "neither a picture nor a known file", is_expected=True)

    unused = defaultdict(list)
    for name, reason in findings.left_out.items():
        if reason not in findings.expected:
            unused[reason].append(name)
    for reason, names in unused.items():
        subject = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"
        source.warn(f"unused: {reason}", f"{subject} went unused: {reason}")


def inventory(data: StoredData) -> list[tuple[str, str, str]]:
    """Returns a row for each file and array: its name, its role, and its splits or the reason."""
    reader = data.reader
    rows = {name: ("ignored", reason) for name, reason in data.found.left_out.items()}
    rows |= {name: ("metadata", purpose) for name, purpose in data.found.metadata.items()}
    rows |= dict.fromkeys([*reader.annotations(), *reader.mask_arrays], ("mask", ""))
    splits_by_file: dict[str, dict[str, None]] = defaultdict(dict)
    for split, scenes in data.splits.items():
        for owner, index in scenes.members:
            if owner is reader:
                splits_by_file[reader.file_of(index)][split] = None
    rows |= {name: ("image", ", ".join(splits)) for name, splits in splits_by_file.items()}
    return [(name, *rows[name]) for name in sorted(rows)]
