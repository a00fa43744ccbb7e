"""The shared implementation of the formats that consist of label files beside images."""
