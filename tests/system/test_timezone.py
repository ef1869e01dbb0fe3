import pytest

from rmgr.system.timezone import local_zone_name


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ("Asia/Tokyo", "Asia/Tokyo"),
        (":Asia/Tokyo", "Asia/Tokyo"),
        (":/usr/share/zoneinfo/posix/Asia/Tokyo", "Asia/Tokyo"),
        ("", "UTC"),
        ("Nowhere/Land", "Europe/Oslo"),
        ("Europe", "Europe/Oslo"),
        (None, "Europe/Oslo"),
    ],
)
def test_tz_comes_before_the_system_setting(tmp_path, monkeypatch, setting, name):
    (tmp_path / "localtime").symlink_to("../usr/share/zoneinfo/Europe/Oslo")
    monkeypatch.delenv("TZ", raising=False)
    if setting is not None:
        monkeypatch.setenv("TZ", setting)
    assert local_zone_name(tmp_path) == name


def test_without_a_link_the_timezone_file_counts_and_then_utc(tmp_path, monkeypatch):
    monkeypatch.delenv("TZ", raising=False)
    assert local_zone_name(tmp_path) == "UTC"
    (tmp_path / "timezone").write_text("America/Lima\n")
    assert local_zone_name(tmp_path) == "America/Lima"
