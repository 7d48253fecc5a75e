"""`featshard prune`: deletes the tars that no store uses."""

from featshard.config import Config
from featshard.errors import plural
from featshard.format import commit
from featshard.publishing import retention
from featshard.runs import lock
from featshard.util import units


def prune(config: Config, *, dry: bool) -> str:
    """Return what was freed, or would be."""
    if dry or not config.output.is_dir():
        return _describe(retention.prunable(config), "Would free")
    lock.acquire(config.output)
    try:
        for source in config.sources:
            commit.roll_forward(config.output / source)
        found = retention.prunable(config)
        said = _describe(found, "Freed")
        for files in (found.replaced, *found.unused.values()):
            retention.remove(files)
        return said
    finally:
        lock.release(config.output)


def _describe(found: retention.Prunable, verb: str) -> str:
    parts = {"replaced tars": found.replaced} | {
        f"{home}, no longer stored": f for home, f in found.unused.items()
    }
    sizes = {what: (len(files), retention.size_of(files)) for what, files in parts.items() if files}
    lines = [
        f"  {what}: {plural(count, 'file')}, {units.size(size)}" for what, (count, size) in sizes.items()
    ]
    count, size = (sum(values) for values in zip((0, 0), *sizes.values(), strict=True))
    lines.append(f"{verb} {plural(count, 'file')}, {units.size(size)}." if count else "Nothing to prune.")
    lines += [
        f"{home} is no longer in the config, but its store still lists it. Run the workflow, and prune again."
        for home in found.still_listed
    ]
    return "\n".join(lines)
