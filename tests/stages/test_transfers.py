"""The host-device transfers that each additional image causes in a stage."""

import pytest

from benchmarks.accelerator.host_cost import (
    OBJECT_COUNT,
    count_transfers_per_image,
    make_workload,
)

pytestmark = pytest.mark.usefixtures("quick_compilation")

IMAGE_COUNT, REGION_COUNT = 2, 512
FEATURE_ROW_BYTES = 256 * 4
CANVAS_BYTES = 512 * 512 * 3
MATCH_BYTES = 4096 * 24  # an IoU, a label and four deltas for each padded proposal
METADATA_BYTES = 32 * 1024  # boxes, indices, signs and counts


@pytest.fixture(scope="module")
def count_per_image():
    workload = make_workload(2 * IMAGE_COUNT, REGION_COUNT, refit_after=1)  # refits every image
    return lambda stage_name: count_transfers_per_image(stage_name, workload, IMAGE_COUNT)


def test_mining_keeps_features_and_cache_on_the_device(count_per_image):
    counts = count_per_image("mining")
    object_bytes = OBJECT_COUNT * FEATURE_ROW_BYTES
    assert object_bytes <= counts.device_to_host_bytes <= object_bytes + METADATA_BYTES
    # The positives and the negatives each take one pass over the images.
    assert CANVAS_BYTES <= counts.host_to_device_bytes <= 2 * (CANVAS_BYTES + METADATA_BYTES)
    assert counts.wait_count <= 4


def test_regression_keeps_features_on_the_device_and_uploads_each_image_once(count_per_image):
    counts = count_per_image("regression")
    assert counts.device_to_host_bytes <= MATCH_BYTES + FEATURE_ROW_BYTES
    assert CANVAS_BYTES <= counts.host_to_device_bytes <= CANVAS_BYTES + MATCH_BYTES
    assert counts.wait_count <= 3


def test_testing_downloads_only_detections(count_per_image):
    counts = count_per_image("test")
    assert 0 < counts.device_to_host_bytes <= 200_000
    assert CANVAS_BYTES <= counts.host_to_device_bytes <= CANVAS_BYTES + METADATA_BYTES
    assert counts.wait_count <= 1
