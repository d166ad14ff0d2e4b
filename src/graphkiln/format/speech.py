"""What a compiled speech model has besides its code, and the names of its inputs.

The input `stage` says which of three parts a run computes. The others' outputs are then zeros, or empty.

- `SPECTROGRAM` turns `samples`, in rows of `HOP`, into a row of `spectrogram` for each frame that they cover.
- `ENCODER` takes up to a window of those rows as `frames`, and the recording's highest entry as `loudest`. It writes
  the keys and values that the decoder attends to into `audio_cache`.
- `DECODER` is a step of a language model, with the inputs and the output that `language.py` describes.
"""

from graphkiln.base.records import record

# The attachment that is a `SpeechModel` as JSON. The tokenizer is attached as a language model's is.
SETTINGS = "speech model"
SPECTROGRAM, ENCODER, DECODER = range(3)
# Samples in a second, from one frame to the next, and in a frame. A frame reaches into `OVERLAP` further hops.
RATE, HOP, FRAME = 16_000, 160, 400
OVERLAP = FRAME // HOP
# Frames for each position of the encoder, which is also the step from one timestamp to the next.
STRIDE = 2


@record
class SpeechModel:
    # The frames that the encoder takes at once, and the most tokens that the decoder has for them.
    window: int
    context: int
    # Special tokens. The timestamps follow `no_timestamps`.
    start: int
    end: int
    no_timestamps: int
    # The token of each language and task by its name. A model of English alone has none.
    languages: tuple[tuple[str, int], ...]
    tasks: tuple[tuple[str, int], ...]
    # The defaults. With no language, it is detected.
    language: str | None
    task: str
    # The tokens that are never chosen, and those that are not chosen first.
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    # The highest timestamp that a window may start with, counted from the first.
    latest_start: int


_NAMES = """
af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian, bg bulgarian, bn bengali,
bo tibetan, br breton, bs bosnian, ca catalan, cs czech, cy welsh, da danish, de german, el greek, en english,
es spanish, et estonian, eu basque, fa persian, fi finnish, fo faroese, fr french, gl galician, gu gujarati, ha hausa,
haw hawaiian, he hebrew, hi hindi, hr croatian, ht haitian creole, hu hungarian, hy armenian, id indonesian,
is icelandic, it italian, ja japanese, jw javanese, ka georgian, kk kazakh, km khmer, kn kannada, ko korean, la latin,
lb luxembourgish, ln lingala, lo lao, lt lithuanian, lv latvian, mg malagasy, mi maori, mk macedonian, ml malayalam,
mn mongolian, mr marathi, ms malay, mt maltese, my myanmar, ne nepali, nl dutch, nn nynorsk, no norwegian, oc occitan,
pa punjabi, pl polish, ps pashto, pt portuguese, ro romanian, ru russian, sa sanskrit, sd sindhi, si sinhala,
sk slovak, sl slovenian, sn shona, so somali, sq albanian, sr serbian, su sundanese, sv swedish, sw swahili, ta tamil,
te telugu, tg tajik, th thai, tk turkmen, tl tagalog, tr turkish, tt tatar, uk ukrainian, ur urdu, uz uzbek,
vi vietnamese, yi yiddish, yo yoruba, yue cantonese, zh chinese"""
LANGUAGE_CODES = {name: code for code, name in (pair.strip().split(" ", 1) for pair in _NAMES.split(","))}


def language_code(language: str) -> str:
    """From a code such as "fr", its token "<|fr|>", or its name in English."""
    return LANGUAGE_CODES.get(language.lower(), language.lower().strip("<|>"))
