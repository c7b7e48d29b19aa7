"""Split your own images into objects."""

from mvba.cli.arguments import Parser, path
from mvba.config.options import Config
from mvba.console import say
from mvba.folder import check_out


def main(argv: list[str]) -> None:
    keys = ("model.", "seed", "data.image_size", "data.fit", "data.crop")
    parser = Parser("predict", __doc__, Config, prefix=keys)
    parser.add_model_source()
    parser.add_argument("images", type=path, nargs="+", metavar="IMAGE|FOLDER")
    parser.add_argument("--out", type=path, metavar="DIR", required=True)
    given, settings = parser.parse(argv)
    check_out(given.out)

    from mvba.evaluation.prediction import find_images, predict
    from mvba.evaluation.sources import open_model
    from probing.device import pick_device

    images = find_images(given.images, given.out)
    model = open_model(
        given.model, settings, given.config, given.weights, given.weights_key, given.allow_imports
    ).model
    if given.slots:
        model = model.with_slots(given.slots)
    predict(model.to(pick_device(given.device, "--device")), images, given.out)
    say(f"Split {len(images)} images. Report: {given.out / 'report.html'}")
