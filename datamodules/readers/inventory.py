"""Accounts for every file and array under a root: an image, a mask, metadata, or ignored."""

from collections import defaultdict

from datamodules.discovery.files import is_image, is_unreadable_picture, unread_pictures
from datamodules.discovery.names import MASK_WORDS, PASS_WORDS, folder_of, stem, words
from datamodules.discovery.source import Source
from datamodules.manifest import UNUSED, file_and_part
from datamodules.readers.stored import StoredData

_ANNOTATION_SUFFIXES = (".json", ".jsonl", ".xml", ".txt", ".csv", ".geojson")
_ANNOTATION_WORDS = MASK_WORDS | {"result", "polygons", "export"}


def account_for_the_rest(source: Source, images: set[str], masks: set[str]) -> None:
    """Gives a reason to each file that is not in use, and warns of what is unused."""
    findings = source.found
    known = {*images, *masks, *findings.metadata, *findings.left_out}
    image_names = {stem(name).rpartition("/")[2] for name in source.images}
    image_folders = set(map(folder_of, images))
    needs_no_masks = bool(masks) or source.options.masks == []
    for name in (name for name in source.files if name not in known):
        is_annotation = name.lower().endswith(_ANNOTATION_SUFFIXES) and (
            stem(name).rpartition("/")[2] in image_names or _ANNOTATION_WORDS & set(words(name))
        )
        if reason := unread_pictures(name):
            source.leave_out([name], reason)
            if folder_of(name) in image_folders and _is_lost_picture(name, source):
                text = f"{source.root / name} lies among the images, and {reason}"
                source.doubt("images", f"{text}, or choose the others with data.images")
        elif is_image(name):
            source.leave_out([name], "not among the images or masks")
        elif is_annotation and not needs_no_masks:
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


def _is_lost_picture(name: str, source: Source) -> bool:
    """Returns whether a file is a picture that cannot be read.

    A render pass is none, and nor is the raw form of a picture that is read.
    """
    is_other_form = stem(name) in source.image_stems or PASS_WORDS & set(words(name))
    return is_unreadable_picture(name) and not is_other_form


def inventory(data: StoredData) -> list[tuple[str, str, str]]:
    """Returns a row for each file and array: its name, its role, and its splits or the reason."""
    rows = {name: ("ignored", reason) for name, reason in data.found.left_out.items()}
    rows |= {name: ("metadata", purpose) for name, purpose in data.found.metadata.items()}
    rows |= dict.fromkeys(data.mask_files(), ("mask", ""))
    splits_by_file: dict[str, dict[str, None]] = defaultdict(dict)
    for record in data.records:
        if record.split != UNUSED and not data.unlabelled_prefix(record):
            file, part = file_and_part(record.image)
            splits_by_file[file + part.partition("[")[0]][record.split] = None
    rows |= {name: ("image", ", ".join(splits)) for name, splits in splits_by_file.items()}
    return [(name, *rows[name]) for name in sorted(rows)]
