import contextlib

import pytest
from machine import CHECKOUT, booted

pytest.register_assert_rewrite("main_job")

DIST = CHECKOUT / "target/dist"


@pytest.fixture
def boot():
    """Starts a machine that has what `make dist` built in /srv/dist."""
    with contextlib.ExitStack() as stack:

        def start(*, with_deb=True, **options):
            assert list(DIST.glob("*.deb")), f"nothing is in {DIST}; use `make test-packaging`"
            machine = stack.enter_context(booted(shared={"/srv/dist": DIST}, **options))
            machine.write("/srv/origin/weights", "of the origin")
            if with_deb:
                # Indexing the manuals would take longer than the rest.
                machine.run("dpkg --no-triggers --install /srv/dist/*.deb")
            return machine

        yield start
