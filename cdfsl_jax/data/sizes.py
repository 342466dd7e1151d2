"""Whether classes are large enough for episodes."""

from collections.abc import Mapping

from cdfsl_jax.errors import abridged, require


def require_enough(origin: str, sizes: Mapping[str, int], way: int, shot: int, query: int, query_option: str) -> None:
    """Refuses classes that cannot fill an episode, and says what would fit."""
    require(len(sizes) >= way, f"{origin} has {len(sizes)} classes, fewer than the {way} ways of an episode.")
    short = sorted((size, name) for name, size in sizes.items() if size < shot + query)
    if short:
        fits = short[0][0] - shot
        advice = f"{query_option}={fits} would fit." if query and fits > 0 else "Add images, or ask for fewer."
        lines = abridged([f"class {name!r} has {size}" for size, name in short])
        require(
            False,
            f"{shot} support + {query} query images need {shot + query} a class, but in {origin}:{lines}\n{advice}",
        )
