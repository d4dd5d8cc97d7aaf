import zipfile

from conftest import DIST
from machine import PYTHON
from main_job import mount_and_load, use_kv


def test_an_ordinary_user_installs_it_loads_a_model_and_uses_kv(boot):
    machine = boot(with_deb=False, online=True)
    machine.run(f"{PYTHON} -m venv --without-pip venv", "ordinary")
    pip = f"{PYTHON} -m pip --python venv/bin/python"
    machine.run(f"{pip} install --no-index --find-links /srv/dist tierio", "ordinary")
    mount_and_load(machine, "venv/bin/tierio", "ordinary")
    use_kv(machine, "venv", "ordinary")


def test_it_is_tagged_for_other_machines_and_has_the_licences():
    (path,) = DIST.glob("*.whl")
    assert "-cp311-abi3-manylinux_" in path.name
    with zipfile.ZipFile(path) as wheel:
        (information,) = (d for d in zipfile.Path(wheel).iterdir() if d.suffix == ".dist-info")
        assert "License-Expression: Apache-2.0" in (information / "METADATA").read_text()
        assert "Apache License" in (information / "licenses/LICENSE").read_text()
        assert "\nfuser " in (information / "licenses/THIRD-PARTY-NOTICES").read_text()
