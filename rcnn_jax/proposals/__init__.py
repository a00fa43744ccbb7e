"""Region proposals: selective search, and a reader for boxes that other methods computed."""

from rcnn_jax.proposals.files import Layout, read_proposals
from rcnn_jax.proposals.search import Mode, SearchSettings, propose, selective_search

__all__ = ["Layout", "Mode", "SearchSettings", "propose", "read_proposals", "selective_search"]
