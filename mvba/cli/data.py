"""Summarise a data set, drawn or stored, with a contact sheet; or export scenes and pairs."""

from datamodules.utils.errors import require
from mvba.cli.arguments import Parser, path
from mvba.config.files import read_settings
from mvba.config.options import Config
from mvba.config.reading import build
from mvba.report.console import say
from mvba.training.folder import check_out, locked


def main(argv: list[str]) -> None:
    parser = Parser("data", __doc__, Config, prefix="data.")
    parser.add_config()
    parser.add_argument("--out", type=path, metavar="DIR", required=True)
    parser.add_argument(
        "--export",
        choices=["scenes", "pairs"],
        action="append",
        default=[],
        help="also write the scenes, or the binding pairs, as PNG and CSV",
    )
    given, overrides = parser.parse(argv)
    options = build(read_settings(given.config), overrides).data
    check_out(given.out)
    for kind in given.export:
        require(not (given.out / kind).exists(), f"--out: {given.out / kind} exists already")
    require(
        "scenes" not in given.export or options.root or options.train_scenes,
        "--export scenes: an endless stream cannot be written; set data.train_scenes",
    )
    require(
        not options.root or not given.out.resolve().is_relative_to(path(options.root).resolve()),
        f"--out: {given.out} is inside data.root, so its pictures would join the data",
    )

    from datamodules.export import export_pairs, export_scenes
    from datamodules.scenes import SceneDataModule
    from mvba.report.data import save_data_report

    data = SceneDataModule(options)
    say(f"Data: {data.describe()}")
    sample = data.inspect()
    with locked(given.out):
        save_data_report(given.out, data, sample)
        for kind in given.export:
            {"scenes": export_scenes, "pairs": export_pairs}[kind](data, given.out / kind)
            say(f"Wrote {given.out / kind}")
    say(f"Report: {given.out / 'report.html'}")
