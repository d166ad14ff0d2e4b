"""One offline page that shows what the compiler made of a model, and where time and memory go."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from graphkiln.runtime.core.compiled import package_of
from graphkiln.runtime.core.feed import Feed, Intake, measure
from graphkiln.runtime.core.shape_plan import variant_for
from graphkiln.tools.models import Options, Progress
from graphkiln.tools.pictures import add_pictures
from graphkiln.tools.report.contents import gather
from graphkiln.tools.report.page import write_page
from graphkiln.tools.report.profile import Profile, take_profile
from graphkiln.tools.samples import open_sized, sample_sizes


@dataclass(frozen=True)
class Report:
    output: str
    file_bytes: int
    kernels: int
    # Why the page has no profile, or None if it has one.
    no_profile: str | None


def write_report(
    path: Path,
    output: Path,
    feed: Feed | None,
    options: Options,
    *,
    pictures: Sequence[tuple[str | None, Path]] = (),
    threads: int | None = None,
    profile: bool = True,
    progress: Progress | None = None,
) -> Report:
    """Describe a .kiln file or a source model, at the sizes of the feed or else of made-up inputs."""
    model, sizing = open_sized(path, feed, options, progress)
    description = package_of(model).description
    if feed is None:
        sizes, overridden = sample_sizes(model, **sizing), False
    else:
        feed = add_pictures(feed, pictures, model.image_inputs)
        arrays, overridden = Intake(description, package_of(model).weights).take(feed)
        sizes = measure(arrays, description)[0]
    found = take_profile(model, feed, sizing, threads) if profile else "It was left out, with --no-profile."
    variant = (
        found.variant
        if isinstance(found, Profile)
        else model._variants[variant_for(model._variants, sizes, overridden)]
    )
    sizes = found.sizes if isinstance(found, Profile) else sizes
    size = write_page(output, gather(path.name, model, variant, sizes, found, made_up=feed is None))
    return Report(str(output), size, len(variant.steps), found if isinstance(found, str) else None)
