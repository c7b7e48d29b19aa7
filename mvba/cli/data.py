"""Show a data set as a model would get it, and write its manifest; or export scenes and pairs."""

from datamodules.utils.errors import require
from mvba.cli.arguments import Parser, path
from mvba.config.files import read_settings
from mvba.config.options import Config
from mvba.config.reading import build
from mvba.console import say
from mvba.out_folder import DATA
from mvba.storage.folder import locked


def main(argv: list[str]) -> None:
    """Runs `mvba data`."""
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
    root = path(options.root) if options.root else None
    DATA.check(given.out, [root])
    for kind in given.export:
        require(not (given.out / kind).exists(), f"--out: {given.out / kind} exists already")
    require(
        "scenes" not in given.export or not options.is_synthetic or options.train_scenes,
        "--export scenes: an endless stream cannot be written; set data.train_scenes",
    )
    require(
        root is None or not given.out.resolve().is_relative_to(root.resolve()),
        f"--out: {given.out} is inside data.root, so its pictures would join the data",
    )

    from datamodules.export import export_pairs, export_scenes
    from datamodules.readers.opening import open_stored
    from datamodules.scenes import SceneDataModule
    from mvba.report.data import save_data_report

    stored = None if options.is_synthetic else open_stored(options, is_draft=True)
    data = SceneDataModule(options, stored=stored)
    say(f"Data: {data.describe()}")
    sample = data.inspect()
    doubts = list(stored.found.doubts.values()) if stored else []
    with locked(given.out):
        with DATA.writing(given.out) as draft:
            save_data_report(draft, data, sample)
        for kind in [] if doubts else given.export:
            {"scenes": export_scenes, "pairs": export_pairs}[kind](data, given.out / kind)
            say(f"Wrote {given.out / kind}")
    if root:
        say(f"Manifest: {given.out / 'manifest.csv'}")
    say(f"Report: {given.out / 'report.html'}")
    require(
        not doubts,
        f"{'. '.join(doubts)}. {given.out / 'manifest.csv'} holds the best guess; you may also "
        "correct that file, and pass it as data.root",
    )
