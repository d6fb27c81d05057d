"""Keeps a raised `novelty-limit` from outliving the model that it was tuned for.

The scale of the novelty score changes with each training, so a limit that removed one model's false
alarms can make the next model accept every scene.
"""

import json
import logging
import math
from dataclasses import dataclass, replace

from clf_runtime.classifier import Classifier, ClassifierLoader
from clf_runtime.defaults import DEFAULT_NOVELTY_LIMIT
from clf_runtime.file_io import PathLike
from clf_runtime.model_store import to_model_id
from clf_runtime.spec import SPEC_KEY

logger = logging.getLogger("edgeclf")

# A config that names no model dates from before this format version, as does its model.
_MIN_CHECKED_FORMAT_VERSION = 3


@dataclass
class TunedLimitLoader:
    """A `ClassifierLoader` that gives every other model the default limit."""

    load_classifier: ClassifierLoader
    model_id: str | None
    """None selects the first model that is loaded. It is empty if a config names no model."""

    def __call__(self, path: PathLike | None) -> Classifier:
        classifier = self.load_classifier(path)
        options = classifier.postprocess_options
        model_id = to_model_id(classifier.spec.checkpoint_sha256)
        if self.model_id is None or (not self.model_id and _has_old_format(classifier)):
            self.model_id = model_id
        is_raised = DEFAULT_NOVELTY_LIMIT < options.novelty_limit < math.inf
        if is_raised and model_id and model_id != self.model_id.strip().lower():
            logger.warning(
                f"using novelty-limit {DEFAULT_NOVELTY_LIMIT:g}, since {options.novelty_limit:g} "
                f"is not known to be tuned for {classifier.model.path}. Check that it rejects "
                f'a wrong scene, then set tuned-for = "{model_id}"'
            )
            classifier.postprocess_options = replace(options, novelty_limit=DEFAULT_NOVELTY_LIMIT)
        return classifier


def _has_old_format(classifier: Classifier) -> bool:
    text = classifier.model.metadata.get(SPEC_KEY)
    return bool(text and json.loads(text)["format_version"] < _MIN_CHECKED_FORMAT_VERSION)
