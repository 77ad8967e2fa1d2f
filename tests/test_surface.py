import pkgutil

import natsoc
from tests import surface


def test_no_other_module_looks_public():
    found = {module.name for module in pkgutil.iter_modules(natsoc.__path__, "natsoc.")}
    assert {name for name in found if "._" not in name} == set(surface.MODULES[1:])


def test_the_reference_is_current():
    assert surface.REFERENCE.read_text() == surface.reference(), "run: python -m tests.surface"
