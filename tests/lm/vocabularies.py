"""Small tokenizers of each kind, built without a download."""

import functools

WORDS = ["in", "Paris", "big", "world", "2", "12"]
LETTERS = sorted(set("".join(WORDS)))
SPECIAL = ["<unk>", "<s>", "</s>"]

# These put a space before the first word, or read it as if one were there.
PREFIXED = [
    "first",
    "always",
    "legacy",
    "llama",
    "unigram",
    "spaced bytes",
    "wordpiece",
]
KINDS = [*PREFIXED, "never", "bytes"]


def _merged(alphabet, space):
    """A vocabulary and merges with each word, with a space before it and without.

    As in Llama 2, a number has no token with a space.
    """
    merges = [(x[:i], x[i]) for x in WORDS for i in range(1, len(x))]
    merges += [(space, x) for x in WORDS if x.isalpha()]
    return _numbered([*alphabet, *map("".join, merges)]), merges


def _numbered(names):
    return {x: i for i, x in enumerate(dict.fromkeys([*SPECIAL, *names]))}


def _sentencepiece_vocabulary():
    return _merged([*(f"<0x{x:02X}>" for x in range(256)), "▁", *LETTERS], "▁")


def _backend(kind):
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

    match kind:
        case "bytes" | "spaced bytes":
            alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
            made = Tokenizer(models.BPE(*_merged(alphabet, "Ġ")))
            made.pre_tokenizer = pre_tokenizers.ByteLevel(kind == "spaced bytes")
            made.decoder = decoders.ByteLevel()
        case "unigram":
            vocabulary, _ = _merged(["▁", *LETTERS], "▁")
            made = Tokenizer(models.Unigram([(x, -1.0) for x in vocabulary], 0))
            made.pre_tokenizer = pre_tokenizers.Metaspace()
            made.decoder = decoders.Metaspace()
        case "wordpiece":
            names = [mark + x for mark in ("", "##") for x in WORDS + LETTERS]
            made = Tokenizer(models.WordPiece(_numbered(names), unk_token="<unk>"))
            made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
            made.decoder = decoders.WordPiece()
        case "words":  # Every token has a mark for a space.
            made = Tokenizer(models.WordLevel(_numbered("▁" + x for x in WORDS)))
            made.pre_tokenizer = pre_tokenizers.Metaspace()
            made.decoder = decoders.Metaspace()
        case "suffix":  # The mark for a space follows the word.
            vocabulary = _numbered(["n</w>", "i", "n"])
            made = Tokenizer(models.BPE(vocabulary, [], end_of_word_suffix="</w>"))
            made.pre_tokenizer = pre_tokenizers.Whitespace()
            made.decoder = decoders.BPEDecoder()
        case _:
            model = models.BPE(*_sentencepiece_vocabulary(), byte_fallback=True)
            made = Tokenizer(model)
            if kind == "legacy":
                steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
                made.normalizer = normalizers.Sequence(steps)
            else:
                made.pre_tokenizer = pre_tokenizers.Metaspace("▁", kind, split=False)
            steps = [decoders.Replace("▁", " "), decoders.ByteFallback()]
            steps += [decoders.Fuse(), decoders.Strip(" ", left=int(kind != "never"))]
            made.decoder = decoders.Sequence(steps)
    return made


@functools.cache
def built(kind, template="<s> $A"):
    """A tokenizer of transformers, which adds what the template has around `$A`."""
    import transformers
    from tokenizers.processors import TemplateProcessing

    if kind == "llama":
        inner = transformers.LlamaTokenizer(*_sentencepiece_vocabulary())
    else:
        names = dict(zip(["unk_token", "bos_token", "eos_token"], SPECIAL, strict=True))
        inner = transformers.TokenizersBackend(tokenizer_object=_backend(kind), **names)
    inner.backend_tokenizer.post_processor = TemplateProcessing(
        template, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return inner
