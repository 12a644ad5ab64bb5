import pytest

from storyray import StoryrayError
from storyray.storage import locate, public_name

SECRETS = {
    "https://me:hush@host/a.csv": "https://host/a.csv",
    "https://hush@host:8080/a.csv?sig=hush@hush": "https://host:8080/a.csv",
    "https://me:hu@sh@host/a.csv": "https://host/a.csv",
    "s3://KEY:ab/hu?sh@bucket/a.csv": "s3://bucket/a.csv",
    "simplecache::https://me:hush@host/a.csv": "simplecache::https://host/a.csv",
    "zip://a.csv::https://me:hush@host/a.zip?sig=hush": "zip://a.csv::https://host/a.zip",
}


@pytest.mark.parametrize(("uri", "shown"), SECRETS.items())
def test_a_uri_is_named_without_its_secrets(uri, shown):
    assert public_name(uri) == shown


@pytest.mark.parametrize("name", ["s3://b/me@home/a", "http://host:80/a@b", "why?.csv", "me@b/a"])
def test_a_name_with_no_secret_stays_whole(name):
    assert public_name(name) == name


def test_a_runs_uri_may_hold_no_secret():
    with pytest.raises(StoryrayError, match="cannot hold credentials"):
        locate("s3://KEY:ab/hush@bucket/run")
