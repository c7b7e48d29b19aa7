"""Finds which of the inputs of `compare` are seeds of one arm, and names each arm."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from datamodules.utils.errors import require
from mvba.config.architectures import model_name
from mvba.config.effects import training_changes
from mvba.config.options import config_from
from mvba.study.scores import RunScores


def name_arms(inputs: Sequence[RunScores]) -> None:
    """Names each input that has no `arm` yet. Runs that differ only in their seed form an arm.

    An arm is called after its model, if no other has that name, and else after its first input.
    """
    stated = {scores.arm for scores in inputs} - {""}
    unnamed = [scores for scores in inputs if not scores.arm]
    groups = _group(unnamed)
    if len(groups) == 1 and groups[0][0].meta and not stated:
        groups = [[scores] for scores in unnamed]  # all there is to compare is the checkpoints

    short_names = _short_names([scores.source for scores in unnamed])
    by_source = [short_names[group[0].source] for group in groups]
    by_model = [_model_name(group[0]) for group in groups]
    taken = stated | {name for name, model in zip(by_source, by_model, strict=True) if not model}
    names = [
        model if model and by_model.count(model) == 1 and model not in taken else source
        for model, source in zip(by_model, by_source, strict=True)
    ]
    if len(set(names)) < len(names):  # a folder is named like another's model
        names = by_source
    for group, name in zip(groups, names, strict=True):
        for scores in group:
            scores.arm = name

    (arm, seed), times = Counter((scores.arm, scores.seed) for scores in inputs).most_common(1)[0]
    require(times == 1, f"{arm} is given twice" + ("" if seed is None else f" with seed {seed}"))


def _model_name(scores: RunScores) -> str | None:
    return model_name(config_from(scores.meta["config"]).model) if scores.meta else None


def _short_names(paths: Sequence[Path]) -> dict[Path, str]:
    """Returns a file's stem or a folder's name,
    with as many parent folders as it takes to differ.
    """
    parts = {p: (p.with_suffix("") if p.is_file() else p).absolute().parts for p in paths}

    def name(own: tuple[str, ...], length: int = 1) -> str:
        is_shared = any(
            other != own and other[-length:] == own[-length:] for other in parts.values()
        )
        return name(own, length + 1) if is_shared else "/".join(own[-length:])

    return {path: name(own) for path, own in parts.items()}


def _group(inputs: Sequence[RunScores]) -> list[list[RunScores]]:
    groups: list[list[RunScores]] = []
    for scores in inputs:
        for group in groups:
            if _is_another_seed(group, scores):
                group.append(scores)
                break
        else:
            groups.append([scores])
    return groups


def _is_another_seed(group: list[RunScores], scores: RunScores) -> bool:
    first = group[0]
    if scores.seed in [member.seed for member in group]:
        return False
    if not (first.meta and scores.meta):
        return first.source == scores.source
    trained = first.meta["trained"], scores.meta["trained"]
    as_scored = first.meta, scores.meta
    for a, b in (trained, as_scored):
        changes = training_changes(config_from(a["config"]), config_from(b["config"]))
        if changes.keys() - {"seed"}:
            return False
    if trained[0]["data_fingerprint"] != trained[1]["data_fingerprint"]:
        return False
    code = first.meta.get("code", {}), scores.meta.get("code", {})
    if any(code[0][name] != code[1][name] for name in code[0].keys() & code[1].keys()):
        return False
    # Files of weights may have any names. Of a run, last.ckpt is not best.ckpt.
    return not first.meta["step"] or first.meta["checkpoint"] == scores.meta["checkpoint"]
