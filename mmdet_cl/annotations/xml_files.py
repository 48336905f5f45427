"""XML parsing for VOC and CVAT labels."""

from pathlib import Path
from typing import Any

from lxml import etree

from ..utils.files import check_size, wrap_read_errors

_PARSER = etree.XMLParser(resolve_entities=False, remove_comments=True)


def parse_xml(path: str | Path, max_mib: int) -> Any:
    """Return the root element of ``path``, a file of at most ``max_mib``."""
    check_size(path, max_mib)
    root = etree.fromstring(
        Path(path).read_bytes().lstrip(b' \t\r\n'), _PARSER
    )
    dtd = root.getroottree().docinfo.internalDTD
    if dtd is not None and (dtd.entities() or dtd.system_url):
        raise ValueError('it declares XML entities, which are not expanded')
    return root


def read_root_tag(path: str | Path) -> str | None:
    """Return the tag of the root element of ``path``, or None if invalid."""
    parser = etree.XMLPullParser(['start'], resolve_entities=False)
    with wrap_read_errors(path, 'XML'), open(path, 'rb') as file:
        try:
            parser.feed(file.read(4096).lstrip(b' \t\r\n'))
        except etree.XMLSyntaxError:
            return None  # the format's reader reports the cause
    return next((element.tag for _, element in parser.read_events()), None)


def get_child_texts(node: Any) -> dict[str, str]:
    """Return the text of each child of ``node``, by tag."""
    # Reversed, so that the first of several equal tags is kept.
    children = () if node is None else reversed(node)
    return {child.tag: (child.text or '').strip() for child in children}
