"""The breaks that CHANGELOG.md lists. The promises' tests accept no other.

A break is a fourth-level heading with an upgrade step. Its comments `<!-- accepts: NAME -->` name
what may fail because of it: a signature, or a release's test by its id.
"""

import re

from tests.promises.support import ROOT


def accepted_breaks(release, changelog=None):
    """The names that are accepted for an upgrade from `release`."""
    changelog = (ROOT / "CHANGELOG.md").read_text() if changelog is None else changelog
    accepted = set()
    for section in re.split(r"^## ", changelog, flags=re.MULTILINE)[1:]:
        for entry in re.split(r"^#### ", section, flags=re.MULTILINE)[1:]:
            assert "**Upgrade:**" in entry, f"no upgrade step for: {entry.splitlines()[0]}"
            accepted.update(re.findall(r"<!-- accepts: (.+?) -->", entry))
        if section.startswith(f"Since `{release}`"):
            return accepted
    raise AssertionError(f"CHANGELOG.md has no section for {release}")
