"""Accessors that the assertions on data sets share."""


def get_kinds(dataset):
    return [problem.kind for problem in dataset.problem_records]


def get_ids(dataset):
    return [record.id for record in dataset.records]


def get_boxes(dataset):
    """Return the boxes of all records as one list."""
    return [box for record in dataset.records for box in record.truth.boxes.tolist()]
