"""The C program that embeds CPython."""

import subprocess

import pytest

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}


@pytest.fixture
def host(make):
    program = make("host") / "host"
    return lambda *arguments: subprocess.run(
        [program, *arguments], capture_output=True, text=True, timeout=300
    )


def test_each_native_thread_gets_its_own_reply(host, chat_model):
    done = host(chat_model, *(f"What is the capital of {country}?" for country in CAPITALS))
    assert (done.returncode, done.stderr) == (0, "")
    pieces = [line.split("|", 1) for line in done.stdout.splitlines()]
    for number, capital in enumerate(CAPITALS.values()):
        reply = "".join(text for request, text in pieces if request == str(number))
        assert [city for city in CAPITALS.values() if city in reply] == [capital]
    assert len(pieces) > len(CAPITALS)


def test_a_failure_is_reported(host, tmp_path):
    done = host(tmp_path / "missing.gguf", "Hello")
    assert done.returncode == 1
    assert "ModelLoadError" in done.stderr
