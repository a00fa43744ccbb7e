"""A model without a network, which detects the bounding box of an image's bright pixels."""

import numpy as np
from PIL import Image

from rcnn_jax.model import Model
from rcnn_jax.model.predictors import Predictor, TilePredictor
from rcnn_jax.training.sharding import make_device_mesh
from tests.evaluation.helpers import make_detections


class FakePredictor(Predictor):
    def __init__(self, images):
        super().__init__(make_device_mesh(), ["joint"])
        self.images = images

    def _prepare_input(self, image_input):
        return image_input.image

    def _get_batch_spec(self, image):
        return image.shape, 3  # as on an accelerator, so that images overtake each other

    def _predict_batch(self, batch):
        self.images += batch
        return [{"joint": self._detect_bright_pixels(image)} for image in batch]

    def _detect_bright_pixels(self, image):
        box = Image.fromarray(image.max(axis=2) > 100).getbbox()
        rows = [(box, 0.9, 1), (box, 0.5, 0)] if box else []
        return make_detections(*rows)._replace(masks=np.ones((len(rows), 28, 28), np.float32))


class FakeModel:
    """Has the real ``predict``, and records the images, tile sides and options that it gets."""

    classes, threshold = ("unicorn", "cell"), 0.0
    has_svm_scores = uses_imported_proposals = False
    predict = Model.predict

    def __init__(self):
        self.params, self.images, self.tiles, self.paths = {}, [], [], []

    def refined(self, **options):
        self.refinements = options
        return self

    def _get_predictor(self, tile):
        self.tiles.append(tile)
        predictor = FakePredictor(self.images)
        return predictor if tile is None else TilePredictor(predictor, tile)
