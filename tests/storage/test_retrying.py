"""What a run says while it waits for a server."""

from ckptconv.storage import retrying


def test_a_warning_promises_only_the_next_try(monkeypatch, caplog):
    monkeypatch.setattr(retrying, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(retrying, "_warnings", retrying._Warnings())
    failures = [ConnectionError()]

    def request():
        if failures:
            raise failures.pop()
        return "found"

    assert retrying.patiently(request, lambda _: True) == "found"
    assert caplog.messages == ["a request failed with ConnectionError; trying again in 0 s"]
