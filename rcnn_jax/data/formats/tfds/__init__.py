"""VOC and ImageNet through TensorFlow Datasets."""
