"""The options of the task `questions`."""

from dataclasses import dataclass

from probing.options.common import bounded, listing


@dataclass
class QuestionOptions:
    """The options of the task `questions`.

    Args:
        question_objects: Objects in the questions' images, 1 to 9.
        question_trials: Trials, of two images and six questions each, for each number of objects.
    """

    question_objects: list[int] = listing(2, 4, 6, 8, within=(1, 9))
    question_trials: int = bounded(128, 2, 10**4)
