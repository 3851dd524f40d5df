"""The parts of --image that need no engine. The rest is in tests/system/images/."""

import pytest

from ckptserver.runner.images.program import Setting


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("DIR", "FIXED"),
        ("--out=DIR/a b", "--out=FIXED/a b"),
        ("-oDIR/a", "-oFIXED/a"),
        ("/bin:DIR:LINK/bin", "/bin:FIXED:FIXED/bin"),
        ("cd 'DIR'; cat <DIR/in", "cd 'FIXED'; cat <FIXED/in"),
        ("DIR2 DIR.old DIR-b /mntDIR/a", "DIR2 DIR.old DIR-b /mntDIR/a"),
    ],
)
def test_only_the_folders_own_paths_are_replaced(tmp_path, text, expected):
    (real := tmp_path / "work (1)").mkdir()
    (link := tmp_path / "link").symlink_to(real)

    def filled(template):
        template = template.replace("DIR", str(real)).replace("LINK", str(link))
        return template.replace("FIXED", "/run/ckpt-run/dir")

    assert Setting(None, True, str(link), None, None).translate(filled(text)) == filled(expected)
