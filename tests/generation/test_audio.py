"""Every form of one sound reads as that sound at 16 kHz."""

import io
import sys

import numpy as np
import pytest
import soundfile
from tiny_speech_models import sound

import graphkiln as gk
from graphkiln.generation.audio import read_audio


def encoded(samples, rate, kind="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


def in_container(samples, rate, kind, codec):
    import av

    with av.open(file := io.BytesIO(), "w", kind) as container:
        stream = container.add_stream(codec, rate, layout="stereo", bit_rate=256_000)
        frame = av.AudioFrame.from_ndarray(np.stack([samples, samples]), "fltp", "stereo")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def error_of(found, seconds):
    """Away from the ends, and relative to the sound."""
    expected = sound(seconds)[500:-500]
    return np.linalg.norm(found[500 : 500 + len(expected)] - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("rate", "kind", "subtype", "bound"),
    [
        (44100, "WAV", "PCM_16", 1e-3),
        (16000, "WAV", "FLOAT", 1e-6),
        (11025, "AIFF", "PCM_24", 1e-3),
        (96000, "FLAC", None, 1e-3),
        (22050, "OGG", "VORBIS", 0.2),
        (48000, "MP3", None, 0.2),
    ],
)
def test_formats_rates_and_channels(rate, kind, subtype, bound):
    channels = np.stack([1.5 * sound(1.6, rate), 0.5 * sound(1.6, rate)], 1)
    found = read_audio(encoded(channels, rate, kind, subtype))
    assert (found.dtype, found.shape) == (np.float32, (25600,)) and error_of(found, 1.6) < bound


@pytest.mark.parametrize(("kind", "codec"), [("mp4", "aac"), ("webm", "libopus")])
def test_formats_that_only_ffmpeg_has(kind, codec, monkeypatch):
    data = in_container(sound(1, 48000), 48000, kind, codec)
    assert error_of(read_audio(data), 1) < 0.3
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(gk.InputError, match=r"M4A.*\[speech\]"):
        read_audio(data)


@pytest.mark.parametrize("states_length", [True, False])
def test_an_mp3_of_varying_bit_rate_is_read_whole_and_without_clicks(states_length):
    loud = np.random.default_rng(0).uniform(-0.5, 0.5, 8000)
    data = encoded(np.concatenate([loud, sound(9) / 100]), 16000, "MP3")
    expected = soundfile.read(io.BytesIO(data), dtype="float32")[0]
    if states_length:
        np.testing.assert_allclose(read_audio(data), expected, atol=1e-6)
    else:  # Without its first frame, which has the header
        assert len(read_audio(data[data.index(data[:2], 4) :])) >= len(expected)


def test_what_is_too_high_to_keep_does_not_alias():
    whistle = np.sin(2 * np.pi * 12000 * np.arange(48000) / 48000)
    assert error_of(read_audio(sound(1, 48000) + whistle, 48000), 1) < 1e-3


def test_a_path_a_file_and_bytes_are_alike(tmp_path):
    (path := tmp_path / "no suffix").write_bytes(data := encoded(sound(0.1), 16000, subtype="FLOAT"))
    for audio in (path, str(path), io.BytesIO(data), bytearray(data), sound(0.1).astype(np.float64)):
        np.testing.assert_array_equal(read_audio(audio), sound(0.1))
    assert read_audio(encoded(np.zeros(0), 44100)).shape == read_audio(np.zeros(0), 8000).shape == (0,)


def test_a_playlist_does_not_open_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(encoded(sound(0.1), 16000))
    with pytest.raises(gk.InputError, match="cannot read the file as audio"):
        read_audio(b"ffconcat version 1.0\nfile other.wav\n")


def test_bad_audio_is_named(tmp_path):
    for audio, rate, problem in [
        (b"", None, "cannot read the file as audio"),
        (b"not a sound" * 100, None, "cannot read the file as audio"),
        (encoded(sound(0.1), 16000)[:30], None, "cannot read the file as audio"),
        (encoded(sound(0.1), 1), None, "samples a second, not 1"),
        (tmp_path / "missing.wav", None, "missing.wav"),
        (tmp_path, None, tmp_path.name),
        ([0.0, 0.1], None, "not list"),
        (np.zeros(10, np.int16), None, "floats"),
        (np.zeros((2, 1000)), None, r"\[samples, channels\]"),
        (np.array([0, np.nan]), None, "NaN"),
        (np.zeros(10), 0.5, "rate="),
        (b"", 16000, "only for an array"),
    ]:
        with pytest.raises(gk.KilnError, match=problem):
            read_audio(audio, rate)
