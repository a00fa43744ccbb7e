"""PASCAL VOC's XML format."""
