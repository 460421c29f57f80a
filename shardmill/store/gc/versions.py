"""Which versions go."""

from shardmill.store.gc.plan import DAY, Plan, no_later, written_at
from shardmill.store.gc.usage import Usage
from shardmill.store.history import PINS, RECORDS, History
from shardmill.store.ownership import Objects, owned_versions
from shardmill.store.segments import origin_of
from shardmill.store.versions import MANIFEST


def choose_versions(plan: Plan, running: list[str]) -> list[Usage]:
    """Returns what each version uses, whether it stays or goes."""
    store, usages = plan.store, []
    record_files, pins = store.list(RECORDS), store.list(PINS)
    for name, versions in owned_versions(store).items():
        history = History(store, name)
        is_exempt = name in running or plan.policy.dataset not in (None, name)
        spared = {version for version in versions if is_exempt or history.pin_path(version) in pins}
        for version, usage in _usages(plan, history, versions, spared, record_files).items():
            usages.append(usage)
            if usage.kept:
                continue
            plan.versions += [f"{name}/{version}"] if versions[version] else []
            plan.files |= versions[version]
            # While flows run the cache stays, and the record tells a later gc what to free there.
            own = () if running else (history.record_path(version), history.unannounced_path(version))
            plan.records |= {path: record_files[path] for path in own if path in record_files}
    return usages


def _usages(
    plan: Plan, history: History, versions: dict[str, Objects], spared: set[str], record_files: Objects
) -> dict[str, Usage]:
    policy, records = plan.policy, {version: history.record(version) for version in versions}
    published = [name for name, own in versions.items() if f"{history.folder(name)}/{MANIFEST}" in own]
    reached = {
        version: record.listed_at if (record := records[version]) else written_at(version, own)
        for version, own in versions.items()
    }
    listed = {name: no_later(reached[name], record_files.get(history.record_path(name))) for name in versions}
    last = {history.latest(), *sorted(published, key=reached.__getitem__)[-policy.keep_last :]}
    usages = {}
    for version, record in records.items():
        days = policy.keep_days if version in published else policy.unfinished_days
        is_young = bool(versions[version]) and plan.now - reached[version] < days * DAY
        kept = version in spared or version in last or is_young
        # A version's images were in use until a newer version left them out.
        newer = (listed[other] for other in published if reached[other] > reached[version])
        usages[version] = Usage(
            dataset=history.name,
            version=history.open(version),
            kept=kept,
            until=listed[version] if kept else min(newer, default=plan.now),
            uses={history.parts_folder(version), *map(origin_of, record.uses if record else ())},
            lacks_record=record is None and version in published,
        )
    return usages
