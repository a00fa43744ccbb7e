"""XML parsing that is safe for untrusted files."""

from pathlib import Path
from typing import NoReturn
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import XMLParser

from rcnn_jax.errors import InputError


def parse_xml(path: Path, content: bytes, *, root_tag: str) -> Element:
    """Parse the ``content`` of the file ``path``, whose root element must be ``root_tag``."""
    parser = XMLParser()
    # A default attribute is copied into every element, so it can expand a file as an entity can.
    parser.parser.AttlistDeclHandler = _reject_declaration
    try:
        parser.feed(content)
        root = parser.close()
    except DefusedXmlException as error:
        raise InputError(
            f"{path}: XML attribute or entity declarations are not accepted"
        ) from error
    except (ParseError, ValueError, LookupError) as error:  # the last two for unknown encodings
        is_utf8 = content.decode(errors="ignore").encode() == content
        advice = "" if is_utf8 and isinstance(error, ParseError) else "; save it as UTF-8"
        raise InputError(f"{path}: cannot be read as XML: {error}{advice}") from error
    if root.tag != root_tag:
        raise InputError(f"{path}: the root element is <{root.tag}>; expected <{root_tag}>")
    return root


def _reject_declaration(*_: object) -> NoReturn:
    raise DefusedXmlException
