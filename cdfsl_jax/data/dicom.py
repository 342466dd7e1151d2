"""DICOM files, through pydicom."""

import warnings
from typing import BinaryIO

import numpy as np
import pydicom
from jaxtyping import Bool, Shaped
from pydicom import encaps, pixels, uid

from cdfsl_jax.data.samples import Samples, require_size

warnings.filterwarnings("ignore", module=r"pydicom\.")  # about breaches of the standard that it reads anyway


def read(file: BinaryIO) -> tuple[Samples, int]:
    """The first frame in the modality's units, and the number of further frames."""
    dataset = pydicom.dcmread(file)
    if "Rows" not in dataset or not any(f"{kind}PixelData" in dataset for kind in ("", "Float", "DoubleFloat")):
        raise ValueError("a DICOM file with no picture")
    require_size(dataset.Rows, dataset.Columns)
    frames = int(dataset.get("NumberOfFrames") or 1)
    stored = _first_frame(dataset, frames)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, dataset)[..., :3]
        stored = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
    if dataset.BitsAllocated == 1:
        return Samples(stored[..., None] > 0, False), frames - 1
    if stored.ndim == 3:
        return Samples(stored, False, info={"icc_profile": dataset.get("ICCProfile")}), frames - 1
    return _grey(dataset, stored), frames - 1


def _first_frame(dataset: pydicom.Dataset, frames: int) -> Shaped[np.ndarray, "height width *bands"]:
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in (*uid.JPEGLSTransferSyntaxes, uid.JPEGLossless, uid.JPEGLosslessSV1) or (
        syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8
    ):
        return _through_imagecodecs(dataset, frames)
    try:
        return pixels.pixel_array(dataset, index=0)
    except (RuntimeError, NotImplementedError) as error:
        raise ValueError(f"its DICOM compression, {syntax.name}, cannot be decoded. Save it uncompressed") from error


def _through_imagecodecs(dataset: pydicom.Dataset, frames: int) -> Shaped[np.ndarray, "height width *bands"]:
    """The kinds of JPEG for which pydicom would need further packages."""
    import imagecodecs

    frame = encaps.get_frame(dataset.PixelData, 0, number_of_frames=frames)
    if dataset.file_meta.TransferSyntaxUID in uid.JPEGLSTransferSyntaxes:
        stored = imagecodecs.jpegls_decode(frame)
    else:
        stored = imagecodecs.jpeg8_decode(frame)
    if dataset.PhotometricInterpretation.startswith("YBR"):
        return pixels.convert_color_space(stored, "YBR_FULL", "RGB")
    if dataset.PixelRepresentation:  # JPEG knows no sign
        spare_bits = 8 * stored.itemsize - dataset.BitsStored
        return (stored << spare_bits).view(f"i{stored.itemsize}") >> spare_bits
    return stored


def _grey(dataset: pydicom.Dataset, stored: Shaped[np.ndarray, "height width"]) -> Samples:
    floating, scale = stored.dtype.kind == "f", _holder(dataset, "PixelValueTransformationSequence")
    unscaled = (scale.get("RescaleSlope", 1), scale.get("RescaleIntercept", 0)) == (1, 0)
    plain = unscaled and "ModalityLUTSequence" not in scale
    values = stored if plain else pixels.apply_modality_lut(stored, scale)
    window = _window(_holder(dataset, "FrameVOILUTSequence"))
    if dataset.PhotometricInterpretation == "MONOCHROME1":  # mirrored within its bits, to match MONOCHROME2 files
        bits, signed = dataset.get("BitsStored", 1), dataset.get("PixelRepresentation", 0)
        ends = np.array([0, 2**bits - 1]) - signed * 2 ** (bits - 1)
        mirror = int(ends.sum()) if plain else float(pixels.apply_modality_lut(ends, scale).sum())
        values, window = mirror - values, tuple(mirror - end for end in reversed(window))
    return Samples(values[..., None], floating, _padding(dataset, stored)[..., None], window=window)


def _holder(dataset: pydicom.Dataset, sequence: str) -> pydicom.Dataset:
    """Enhanced files keep in functional groups what others keep at the top."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if dataset.get(groups) and dataset[groups][0].get(sequence):
            return dataset[groups][0][sequence][0]
    return dataset


def _window(holder: pydicom.Dataset) -> tuple[float, ...]:
    if holder.get("WindowCenter") is None or not holder.get("WindowWidth"):
        return ()
    centre, width = (float(np.ravel(holder.get(name))[0]) for name in ("WindowCenter", "WindowWidth"))
    return centre - width / 2, centre + width / 2


def _padding(dataset: pydicom.Dataset, stored: Shaped[np.ndarray, "height width"]) -> Bool[np.ndarray, "height width"]:
    given = [dataset.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    ends = np.array([end for end in given if end is not None], int).astype(stored.dtype)  # often written unsigned
    return (stored >= ends.min()) & (stored <= ends.max()) if ends.size else np.zeros(stored.shape, bool)
