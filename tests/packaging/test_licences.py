import subprocess

import pytest
from machine import CHECKOUT


def run_on_a_dependency(directory, licence, action):
    package = '[package]\nname = "{}"\nversion = "1.0.0"\nedition = "2024"\n'
    manifests = {
        "ours": '[dependencies]\ntheirs = { path = "../theirs" }\n',
        "theirs": f'license = "{licence}"\n' if licence else "",
    }
    for name, rest in manifests.items():
        (directory / name / "src").mkdir(parents=True)
        (directory / name / "src/lib.rs").touch()
        (directory / name / "Cargo.toml").write_text(package.format(name) + rest)
    (directory / "theirs/src/NOTICE").write_text("Keep this line.")
    manifest = f"--manifest-path={directory}/ours/Cargo.toml"
    subprocess.run(["cargo", "generate-lockfile", "--quiet", "--offline", manifest], check=True)
    command = [CHECKOUT / "packaging/licences.py", action, manifest]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    "licence", ["GPL-3.0-only", "(MIT OR ISC) AND GPL-3.0-only", "MIT WITH other", "(MIT", None]
)
def test_a_licence_that_is_not_allowed_is_refused_by_name(tmp_path, licence):
    outcome = run_on_a_dependency(tmp_path, licence, "check")
    assert outcome.returncode == 1
    assert f"theirs 1.0.0 ({licence or 'no licence field'})" in outcome.stderr


@pytest.mark.parametrize("licence", ["GPL-3.0-only/MIT", "GPL-3.0-only AND ISC OR MIT"])
def test_one_allowed_choice_is_enough_and_the_notice_is_passed_on(tmp_path, licence):
    outcome = run_on_a_dependency(tmp_path, licence, "notices")
    assert f"theirs 1.0.0 ({licence})\n\nKeep this line." in outcome.stdout
