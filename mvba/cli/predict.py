"""Split your own images into objects."""

from dataclasses import replace

from datamodules.options import DataOptions
from mvba.cli.arguments import Parser, path
from mvba.config.options import Config
from mvba.config.resolving import resolve
from mvba.console import say
from mvba.out_folder import PREDICTION, require_writable


def main(argv: list[str]) -> None:
    """Runs `mvba predict`."""
    keys = ("model.", "postprocess", "seed", "data.image_size", "data.fit", "data.crop")
    parser = Parser("predict", __doc__, Config, prefix=keys)
    parser.add_model_source()
    parser.add_argument("images", type=path, nargs="+", metavar="IMAGE|FOLDER")
    parser.add_argument("--out", type=path, metavar="DIR", required=True)
    about = "each input is a clip (a GIF, a video or a folder of frames) to track objects through"
    parser.add_argument("--video", action="store_true", help=about)
    given, settings = parser.parse(argv)
    if given.video:
        require_writable(given.out)
    else:
        PREDICTION.check(given.out)

    from datamodules.video_files import clip_at
    from mvba.evaluation.prediction import find_images, predict
    from mvba.evaluation.sources import open_model
    from mvba.evaluation.tracking import predict_clips
    from probing.device import pick_device

    clips = [clip_at(source) for source in given.images] if given.video else []
    images = {} if given.video else find_images(given.images, given.out)
    framing = {key: settings.pop(key) for key in ("data.fit", "data.crop") if key in settings}
    opened = open_model(
        given.model, settings, given.config, given.weights, given.weights_key, given.allow_imports
    )
    model = opened.model.with_slots(given.slots) if given.slots else opened.model
    # A model that was trained on stored images gets these framed as they were. Others get it whole.
    trained_on = DataOptions() if opened.config.data.is_synthetic else opened.config.data
    data = replace(trained_on, **{key.removeprefix("data."): x for key, x in framing.items()})
    model = model.changed(postprocess=resolve(opened.settings, start=opened.config).postprocess)
    model.to(pick_device(given.device, "--device"))
    if given.video:
        predict_clips(model, clips, given.out, data)
        return
    predict(model, images, given.out, data)
    say(f"Split {len(images)} images. Report: {given.out / 'report.html'}")
