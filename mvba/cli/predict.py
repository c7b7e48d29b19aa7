"""Split your own images into objects with a trained run."""

from mvba.cli.arguments import Parser, path
from mvba.console import say
from mvba.run.folder import check_out


def main(argv: list[str]) -> None:
    parser = Parser("predict", __doc__)
    parser.add_model_source()
    parser.add_argument("images", type=path, nargs="+", metavar="IMAGE|FOLDER")
    parser.add_argument("--out", type=path, metavar="DIR", required=True)
    arguments, _ = parser.parse(argv)
    check_out(arguments.out)

    from mvba.checkpoint import load
    from mvba.run.prediction import find_images, predict
    from probing.device import pick_device

    images = find_images(arguments.images, arguments.out)
    model = load(arguments.run, allow_imports=arguments.allow_imports)
    model = model.with_slots(arguments.slots or model.options.slots)
    predict(model.to(pick_device(arguments.device, "--device")), images, arguments.out)
    say(f"Split {len(images)} images. Report: {arguments.out / 'report.html'}")
