"""From URLs to pixels and prompt tokens."""

import base64
import json
import shutil
import struct
import zlib
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import tiny_vision
from tiny_vision import KINDS, data_url, file_of, photo, reference_inputs, user

from transom.errors import RequestError, StartupError, TooLargeError
from transom.frontend.claims import Claim, MemoryBudget
from transom.frontend.media.reader import open_image_reader
from transom.loading.vision import describe_vision

PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}


@pytest.fixture(scope="module")
def reader(vision_folder):
    return tiny_vision.reader(vision_folder("gemma3"))


def seen(reader, file):
    return reader.read([data_url(file)])[0].views[0].encoder_inputs["pixels"].astype(int)


def png_claiming(width, height):
    file = file_of(photo(0))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def check_expansion(folder, kind, settings):
    photos = [photo(0), photo(1, (25, 110)), photo(2, (1, 1)), photo(3, (3, 900))]
    text, expected = reference_inputs(kind, [user("a", photos[0], "then\n", *photos[1:])], **settings)
    reader = tiny_vision.reader(folder, mm_processor_kwargs=settings)
    pictures = reader.read([data_url(each) for each in photos])
    token_ids = tiny_vision.tokenizer(kind).encode(reader.expand(text, pictures), add_special_tokens=False)
    assert token_ids == expected["input_ids"][0].tolist()
    images = reader.locate(token_ids, pictures)
    kinds = expected["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"][0]
    assert [at for image in images for at in range(image.start, image.stop)] == kinds.nonzero()[:, 0].tolist()
    largest = describe_vision(*tiny_vision.opened(folder, mm_processor_kwargs=settings)).most_tokens
    assert max(image.length for image in images) == largest
    return images


@pytest.mark.parametrize("kind", KINDS)
def test_placeholders_expand_as_in_transformers(vision_folder, kind):
    assert len(check_expansion(vision_folder(kind), kind, {})) == 4


def test_processor_settings(vision_folder):
    assert len(check_expansion(vision_folder("gemma3"), "gemma3", PAN_AND_SCAN)) == 4 + 2 + 4
    assert check_expansion(vision_folder("causal"), "causal", {"max_soft_tokens": 140})[0].length > 70


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("gemma3", {"max_soft_tokens": 70}, "but not max_soft_tokens"),
        ("gemma3", {"do_pan_and_scan": "no"}, "true or false"),
        ("gemma3", {"pan_and_scan_max_num_crops": 0}, "positive whole number"),
        ("causal", {"max_soft_tokens": 100}, "70, 140, 280, 560, 1120"),
    ],
)
def test_bad_settings_stop_the_start(vision_folder, kind, settings, words):
    with pytest.raises(StartupError, match=words):
        tiny_vision.reader(vision_folder(kind), mm_processor_kwargs=settings)


def test_settings_come_from_either_file_or_the_defaults(vision_folder, tmp_path):
    folder = shutil.copytree(vision_folder("causal"), tmp_path / "model")
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": {"max_soft_tokens": 140}}))
    for file, side in [("processor_config.json", 11), ("preprocessor_config.json", 8), ("config.json", 16)]:
        assert tiny_vision.reader(folder).read([data_url(photo(0, (50, 50)))])[0].views[0].length == side**2
        (folder / file).unlink()


def test_a_prompt_that_does_not_match_its_images_is_refused(reader):
    pictures = reader.read([data_url(photo(0))])
    with pytest.raises(RequestError, match="shows 0 images where the messages hold 1"):
        reader.expand("the template dropped it", pictures)
    with pytest.raises(RequestError, match="do not match its images"):
        reader.locate([2, 7, 8], pictures)


def test_the_digest_follows_the_pixels(vision_folder):
    reader = tiny_vision.reader(vision_folder("causal"))
    original = photo(0, (120, 84))  # needs no resizing
    touched = original.copy()
    touched.putpixel((119, 83), tuple(level ^ 1 for level in original.getpixel((119, 83))))
    blanks = [PIL.Image.new("RGB", size) for size in [(120, 84), (84, 120)]]  # equal bytes, other positions
    files = [original, touched, *blanks, file_of(original, "BMP")]
    digests = [picture.views[0].digest for picture in reader.read([data_url(file) for file in files])]
    assert len(set(digests[:4])) == 4
    assert digests[4] == digests[0]


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_photos_are_turned_upright(reader, format):
    upright, turn = photo(0), PIL.Image.Transpose
    stored = [turn.FLIP_LEFT_RIGHT, turn.ROTATE_180, turn.FLIP_TOP_BOTTOM, turn.TRANSPOSE, turn.ROTATE_90]
    for orientation, transpose in enumerate([*stored, turn.TRANSVERSE, turn.ROTATE_270], start=2):
        exif = PIL.Image.Exif()
        exif[0x0112] = orientation
        file = file_of(upright.transpose(transpose), format, exif=exif, quality=95)
        assert abs(seen(reader, file) - seen(reader, upright)).mean() < 5


def test_ordinary_photos_look_as_they_should(reader):
    colour, grey = photo(0), photo(0).convert("L")
    cut_out, on_white = colour.convert("RGBA"), colour.copy()
    cut_out.paste((9, 9, 9, 0), (0, 0, 40, 60))
    on_white.paste("white", (0, 0, 40, 60))
    palette = colour.quantize(255)
    palette.paste(255, (0, 0, 40, 60))
    cases = {
        "grey": (file_of(grey, "JPEG", quality=95), grey.convert("RGB")),
        "16-bit grey": (file_of(PIL.Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey.convert("RGB")),
        "CMYK": (file_of(colour.convert("CMYK"), "JPEG", quality=95), colour),
        "progressive": (file_of(colour, "JPEG", quality=95, progressive=True), colour),
        "two JPEGs in one": (file_of(colour, "MPO", quality=95, save_all=True, append_images=[photo(1)]), colour),
        "damaged EXIF": (file_of(colour, "WEBP", lossless=True, exif=b"Exif\0\0nonsense"), colour),
        "alpha": (file_of(cut_out), on_white),
        "WebP with alpha": (file_of(cut_out, "WEBP", lossless=True), on_white),
        "grey with alpha": (file_of(cut_out.convert("LA")), on_white.convert("L").convert("RGB")),
        "transparent GIF": (file_of(palette, "GIF", transparency=255), on_white),
        "animation": (file_of(colour, "WEBP", lossless=True, save_all=True, append_images=[photo(1)]), colour),
    }
    errors = {name: abs(seen(reader, file) - seen(reader, wanted)).mean() for name, (file, wanted) in cases.items()}
    assert max(errors.values()) < 5, errors


def test_base64_dialects(reader):
    file = file_of(photo(0)) + b"\0"
    dialects = [base64.b64encode(file), base64.encodebytes(file), base64.urlsafe_b64encode(file).rstrip(b"=")]
    pictures = reader.read([f"DATA:image/jpeg;name=a;BASE64,{text.decode()}" for text in dialects])
    assert len({picture.views[0].digest for picture in pictures}) == 1


def test_bad_images_are_refused_by_number_and_cause(reader):
    jpeg = file_of(photo(0), "JPEG")
    cases = [
        ("", "neither a data URL"),
        ("photo.png", "neither a data URL"),
        ("data:image/png,abc", "must have the form"),
        ("data:image/png;base64,A", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/png;base64,", "not a JPEG, PNG"),
        (data_url(b"<svg></svg>"), "not a JPEG, PNG"),
        (data_url(file_of(photo(0), "TIFF")), "not a JPEG, PNG"),
        (data_url(file_of(photo(0))[:900]), "truncated or damaged"),
        (data_url(jpeg[:-300]), "truncated or damaged"),
        (data_url(jpeg + b"\xff\xda" * 501), "more than 500 scans"),
        (data_url(png_claiming(8193, 8192)), "too large at 8193 x 8192"),
        (data_url(png_claiming(40_000, 1)), "too large at 40000 x 1"),
        (data_url(png_claiming(30_000, 30_000)), "too large"),
        (data_url(bytes(20 * 2**20 + 1)), "limit of 20 MiB"),
    ]
    for url, words in cases:
        with pytest.raises(RequestError, match=f"^Image 2 .*{words}"):
            reader.read([data_url(jpeg), url])
    with pytest.raises(RequestError, match="33 images, and the limit is 32"):
        reader.read([data_url(jpeg)] * 33)
    with pytest.raises(RequestError, match="pixels in all"):
        reader.read([data_url(png_claiming(8192, 8192))] * 5)


def test_mangled_files_are_read_or_refused(reader):
    generator, refused = np.random.default_rng(0), 0
    for format in ["JPEG", "PNG", "WEBP", "GIF", "BMP"] * 20:
        file = np.frombuffer(file_of(photo(0, (20, 12)), format), np.uint8).copy()
        file[generator.integers(0, min(len(file), 200), 2)] = generator.integers(0, 4, 2)
        try:
            assert seen(reader, file.tobytes()).shape == (96, 96, 3)
        except RequestError:
            refused += 1
    assert 0 < refused < 100


def test_models_without_images_say_why(vision_folder, tiny_folder):
    seeing, options = tiny_vision.opened(vision_folder("gemma3"))
    cases = {
        "takes only text": tiny_vision.opened(tiny_folder("gemma3_text")),
        "--language-model-only": tiny_vision.opened(seeing.path, language_model_only=True),
        "GGUF file holds no vision tower": (replace(seeing, path=seeing.path / "config.json"), options),
        "type is gemma3n": (replace(seeing, config=seeing.config | {"model_type": "gemma3n"}), options),
    }
    for words, model in cases.items():
        reader = open_image_reader(*model)
        assert (reader.accepts_images, reader.read([]), describe_vision(*model)) == (False, [], None)
        with pytest.raises(RequestError, match=words):
            reader.read([data_url(photo(0))])


def test_the_largest_image_is_read_within_its_claim(reader):
    """The worker's memory is limited to what it claims, so this fails if the image is ever copied whole."""
    largest = PIL.Image.new("RGBA", (8192, 8192))
    largest.paste((200, 0, 0, 255), (0, 0, 8192, 4096))
    claim = Claim(budget := MemoryBudget(600 << 20))
    (picture,) = reader.read([data_url(file_of(largest, compress_level=1))], claim)
    pixels = picture.views[0].encoder_inputs["pixels"]
    assert (pixels[0, 0].tolist(), pixels[-1, -1].tolist()) == ([200, 0, 0], [255, 255, 255])
    assert 2 * pixels.nbytes < budget.held < 3 * pixels.nbytes


def test_images_are_claimed_at_their_size_in_the_engine(reader):
    one_pixel, budget = data_url(photo(0, (1, 1))), MemoryBudget()
    reader.read([one_pixel] * 4, Claim(budget))
    assert budget.held > 4 * 2 * 96 * 96 * 3
    with pytest.raises(TooLargeError, match="max-request-memory-bytes"):
        reader.read([one_pixel], Claim(MemoryBudget(1 << 20)))
